cleave_layer(cluster cleave_models cleave_comm cleave_quantize cleave_scheduler)
target_link_libraries(cleave_cluster PRIVATE xxhash)

file(READ coordinator/ray_driver.py ray_driver)
file(CONFIGURE OUTPUT ray_driver.inc CONTENT "R\"python(@ray_driver@)python\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS coordinator/ray_driver.py)
set_source_files_properties(coordinator/ray_launcher.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
