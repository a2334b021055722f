! A whole MPI program, for a host such as Python to load.
subroutine exchange_in_place() bind(c)
  use mpi
  implicit none
  integer :: blocks(2), rank, ierror

  call MPI_Init(ierror)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
  blocks = [10 * rank, 10 * rank + 1]
  call MPI_Alltoall(MPI_IN_PLACE, 1, MPI_INTEGER, blocks, 1, MPI_INTEGER, MPI_COMM_WORLD, ierror)
  if (any(blocks /= [rank, 10 + rank])) error stop 'wrong data'
  call MPI_Finalize(ierror)
end subroutine
