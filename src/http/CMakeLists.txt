find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED)

cleave_layer(http cleave_engine)
target_link_libraries(cleave_http PRIVATE Boost::headers OpenSSL::Crypto)
