tandem_library(cpu SOURCES *.cc LINKS tandem_quant)
