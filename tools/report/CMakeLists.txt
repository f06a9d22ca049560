add_library(tandem_report INTERFACE)
