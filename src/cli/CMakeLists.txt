find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(cleave ${sources})
target_compile_definitions(cleave PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(cleave PRIVATE cleave_http cleave_tune CLI11::CLI11)

# Optimising CLI11 would take longer than all the parsing that it will ever do.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
