// Stands in for all_reduce_perf. Its ranks connect through the real MPI, and its bandwidth is made up.
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  long smallest = 0, largest = 0, gpus = 1;
  for (int i = 1; i < argc; i++) {
    if (!strcmp(argv[i], "--help")) return printf("%s with NCCL %d\n", GENCODE, standInVersion()) < 0;
    if (!strcmp(argv[i], "-b")) smallest = atol(argv[i + 1]);
    if (!strcmp(argv[i], "-e")) largest = atol(argv[i + 1]);
    if (!strcmp(argv[i], "-g")) gpus = atol(argv[i + 1]);
  }
  int rank, size;
  char own[256] = "", all[16][256];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  gethostname(own, 100);
  snprintf(own + strlen(own), 150, " with %s", getenv("NCCL_SOCKET_IFNAME"));
  MPI_Gather(own, 256, MPI_CHAR, all, 256, MPI_CHAR, 0, MPI_COMM_WORLD);
  if (FILE *log = fopen(getenv("NCCL_DEBUG_FILE"), "w")) {
    fprintf(log, "host:1:1 [0] NCCL INFO Using network %s\n", getenv("NCCL_IB_DISABLE") ? "Socket" : "IB");
    fclose(log);
  }
  if (rank == 0) printf("# nThread 1 nGpus %ld\n", gpus);
  fflush(stdout);
  while (size > 1 && getenv("STAND_IN_HANGS")) sleep(1);
  if (rank == 0) {
    for (int i = 0; i < size * gpus; i++) printf("#  Rank %2d on %s\n", i, all[i / gpus]);
    for (long bytes = smallest; bytes <= largest; bytes *= 4)
      printf("%ld %ld float sum -1 10.0 200.0 370.0 0 10.0 200.0 370.0 0\n", bytes, bytes / 4);
    printf("# Out of bounds values : 0 OK\n");
  }
  return MPI_Finalize();
}
