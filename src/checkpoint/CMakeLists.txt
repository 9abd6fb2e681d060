find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)

cleave_layer(checkpoint cleave_plan)
target_link_libraries(cleave_checkpoint PRIVATE CURL::libcurl OpenSSL::Crypto)
