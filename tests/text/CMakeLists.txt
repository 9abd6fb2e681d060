cleave_unit_tests(text)

# Lets the Python tests compare this layer with transformers, without a model.
add_executable(text_probe probe/main.cpp)
target_compile_options(text_probe PRIVATE -O0)
target_include_directories(text_probe PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(text_probe PRIVATE cleave_text)
