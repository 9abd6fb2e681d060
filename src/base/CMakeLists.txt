find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)

cleave_layer(base Threads::Threads fmt::fmt nlohmann_json::nlohmann_json)
target_link_libraries(cleave_base PRIVATE spdlog::spdlog hwloc)
