/* Built under the name of AMD's HIP runtime, so that a process looks as if it may hold device memory. */
int hipInit(unsigned flags) { return flags != 0; }
