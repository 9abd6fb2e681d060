find_package(prometheus-cpp REQUIRED CONFIG)

cleave_layer(engine cleave_checkpoint cleave_models cleave_text cleave_tune)
target_link_libraries(cleave_engine PRIVATE prometheus-cpp::core)
