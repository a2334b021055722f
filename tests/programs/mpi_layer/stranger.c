/* With -DLIBRARY, an MPI of no known family. Without, a program that uses it. */
#include <stdio.h>

int MPI_Init(int *argc, char ***argv);
int MPI_Alloc_mem(long size, void *info, void *base);
int MPI_Alltoallw(long a, long b, long c, long d, long e, long f, long g, long h, long i);

#ifdef LIBRARY
int MPI_Comm_rank(void) { return 0; }
int PMPI_Comm_rank(void) { return 0; }
int MPI_Init(int *argc, char ***argv) { return argc || argv; }
int MPI_Alloc_mem(long size, void *info, void *base) { return printf("%ld %d\n", size, info == base) < 0; }
int MPI_Alltoallw(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
    printf("%ld %ld %ld %ld %ld %ld %ld %ld %ld\n", a, b, c, d, e, f, g, h, i);
    return 42;
}
#else
int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Alloc_mem(1 << 20, NULL, NULL);
    MPI_Alltoallw(1, 2, 3, 4, 5, 6, 7, 8, 1L << 40);
    return MPI_Alltoallw(0, 0, 0, 0, 0, 0, 0, 0, 0) != 42;
}
#endif
