// An exported kernel runs its parallel loops on OpenMP's threads.
#include <omp.h>

static int run_in_parallel(Task* task, void* closure, int wanted) {
  int status = 0;
#pragma omp parallel reduction(| : status)
  {
    Team team = {0, omp_get_num_threads()};
    status |= task(omp_get_thread_num(), &team, closure);
  }
  return status;
}

void* __TVMBackendParallelLaunch = run_in_parallel;
