find_package(OpenSSL REQUIRED)

cleave_layer(comm cleave_base)
target_link_libraries(cleave_comm PRIVATE OpenSSL::SSL ucp uct ucs ucm ${CMAKE_DL_LIBS})
