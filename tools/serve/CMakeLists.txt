add_library(tandem_serve INTERFACE)
