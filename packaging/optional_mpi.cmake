# CPack reads this. One machine needs no MPI, so the .deb must not depend on what the module for several links.
set(SHLIBDEPS_EXECUTABLE dpkg-shlibdeps -xlibopenmpi3)
