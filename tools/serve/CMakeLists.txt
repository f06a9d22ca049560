tandem_library(serve SOURCES *.cc
  LINKS tandem_runtime tandem_text tandem_report Boost::boost OpenSSL::Crypto prometheus-cpp::core)
tandem_embed(tandem_serve ChatPageHtml page/page.html)
tandem_embed(tandem_serve ChatPageStyle page/page.css)
tandem_embed(tandem_serve ChatPageScript page/page.js)
