cleave_layer(tune cleave_cluster)
target_link_libraries(cleave_tune PRIVATE xxhash)
set_source_files_properties(conditions.cpp PROPERTIES COMPILE_DEFINITIONS CLEAVE_VERSION="${PROJECT_VERSION}")
