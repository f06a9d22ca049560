add_library(tandem_probe INTERFACE)
