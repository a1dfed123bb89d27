# Takes the variables that the real Makefile takes, and needs no CUDA.
$(BUILDDIR)/all_reduce_perf: all_reduce.cc
	test "$(MPI)" = 1 && test -x $(CUDA_HOME)/bin/nvcc
	mkdir -p $(BUILDDIR)
	g++ -o $@ $< -DOMPI_SKIP_MPICXX '-DGENCODE="$(NVCC_GENCODE)"' \
	  -I$(MPI_HOME)/include -L$(MPI_HOME)/lib -lmpi -I$(NCCL_HOME)/include -L$(NCCL_HOME)/lib -lnccl
