cleave_unit_tests(models)

# Lets the Python tests compare the weights that Cleave reads with those of each format's own package.
add_executable(weights_probe probe/main.cpp)
target_link_libraries(weights_probe PRIVATE cleave_models)
