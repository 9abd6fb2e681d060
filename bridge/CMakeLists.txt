set(CLEAVE_CARGO_DIR ${PROJECT_BINARY_DIR}/cargo CACHE PATH "Cargo's target directory; builds may share one")
find_program(CLEAVE_CARGO cargo PATHS $ENV{HOME}/.cargo/bin REQUIRED)
find_package(Threads REQUIRED)

set(library ${CLEAVE_CARGO_DIR}/release/libcleave_bridge.a)
set(headers ${CLEAVE_CARGO_DIR}/cxxbridge)

# Runs on every build: cargo knows best what is out of date.
add_custom_target(cleave_bridge_cargo
  COMMAND ${CLEAVE_CARGO} build --release --locked --quiet --target-dir ${CLEAVE_CARGO_DIR}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  BYPRODUCTS ${library} ${headers}/cleave-bridge/src/lib.rs.h
  COMMENT "Building the Rust bridge (a few minutes the first time)"
  VERBATIM)

add_library(cleave_bridge INTERFACE)
add_dependencies(cleave_bridge cleave_bridge_cargo)
target_include_directories(cleave_bridge SYSTEM INTERFACE ${headers})
target_link_libraries(cleave_bridge INTERFACE ${library} Threads::Threads ${CMAKE_DL_LIBS})
