// The threads of CPU kernels: one pool for the whole process, or the OpenMP team that PyTorch already has.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define MOST_THREADS 1024
// Waking a sleeper takes tens of microseconds, so a worker first waits this long for the program's next call.
#define SPIN_NANOSECONDS 300000

// libgomp's entry points, which LLVM's and Intel's OpenMP libraries have too.
typedef struct {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)(void), (*team_size)(void), (*most_threads)(void);
} OpenMp;

// How the call that this thread is making wants to be run.
static _Thread_local struct { int threads; const OpenMp* openmp; } caller;

typedef struct { Task* task; void* closure; int shares; atomic_int status; const OpenMp* openmp; } Loop;

static struct {
  pthread_mutex_t in_use, sleep_lock;
  pthread_cond_t wake;
  int workers, forked;
  Loop* loop;
  _Alignas(64) atomic_int unfinished;
  _Alignas(64) atomic_int sleepers;
  struct { _Alignas(64) atomic_int offered; } share[MOST_THREADS];
} pool;

static void run_share(Loop* loop, int share, int shares) {
  Team team = {0, shares};
  if (loop->task(share, &team, loop->closure)) loop->status = -1;
}

static void take_share(int share) {
  if (pool.share[share].offered && atomic_exchange(&pool.share[share].offered, 0)) {
    run_share(pool.loop, share, pool.loop->shares);
    pool.unfinished--;
  }
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Spins until the counter is zero, or until it is not, and says whether that came in time.
static int spin_until(atomic_int* counter, int nonzero) {
  int64_t end = 0;
  for (unsigned turn = 1; !!*counter != nonzero; turn++) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    if (turn % 64) continue;
    if (!end) end = nanoseconds() + SPIN_NANOSECONDS;
    if (nanoseconds() > end) return 0;
  }
  return 1;
}

static void* work(void* number) {
  const int share = (intptr_t)number;
  for (;;) {
    if (!spin_until(&pool.share[share].offered, 1)) {
      pthread_mutex_lock(&pool.sleep_lock);
      pool.sleepers++;
      // After any wake-up it spins again, even if the caller has done this share meanwhile.
      if (!pool.share[share].offered) pthread_cond_wait(&pool.wake, &pool.sleep_lock);
      pool.sleepers--;
      pthread_mutex_unlock(&pool.sleep_lock);
    }
    take_share(share);
  }
  return 0;
}

static void add_workers(int wanted) {
  sigset_t all, before;  // the program's signals must go to its own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < wanted; pool.workers++) {
    if (pthread_create(&thread, 0, work, (void*)(intptr_t)(pool.workers + 1))) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void run_on_pool(Loop* loop) {
  if (pool.workers < loop->shares - 1) add_workers(loop->shares - 1);
  pool.loop = loop;
  pool.unfinished = loop->shares - 1;
  for (int share = 1; share < loop->shares; share++) pool.share[share].offered = 1;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.sleep_lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.sleep_lock);
  }
  run_share(loop, 0, loop->shares);
  // A worker that is asleep, has no core or could not be started holds nothing up.
  for (int share = 1; share < loop->shares; share++) take_share(share);
  while (!spin_until(&pool.unfinished, 0)) sched_yield();
}

static void run_openmp_share(void* data) {
  Loop* loop = data;
  run_share(loop, loop->openmp->thread_number(), loop->openmp->team_size());
}

int metasched_parallel(Task* task, void* closure, int wanted) {
  Loop loop = {task, closure, caller.threads < MOST_THREADS ? caller.threads : MOST_THREADS, 0, caller.openmp};
  // OpenMP hangs in the child of a process that has used it.
  if (loop.openmp && !pool.forked && loop.shares > 1) {
    const int allowed = loop.openmp->most_threads();
    loop.openmp->parallel(run_openmp_share, &loop, loop.shares < allowed ? loop.shares : allowed, 0);
  } else if (loop.shares > 1 && !pthread_mutex_trylock(&pool.in_use)) {
    run_on_pool(&loop);
    pthread_mutex_unlock(&pool.in_use);
  } else {
    run_share(&loop, 0, 1);  // another call has the other cores
  }
  return loop.status;
}

// A forked child has none of its parent's threads, and may have copied a lock that one of them held.
static void empty_pool(void) {
  pthread_mutex_init(&pool.in_use, 0);
  pthread_mutex_init(&pool.sleep_lock, 0);
  pthread_cond_init(&pool.wake, 0);
  for (int share = 0; share < MOST_THREADS; share++) pool.share[share].offered = 0;
  pool.workers = pool.sleepers = 0;
  pool.forked = 1;
}

void metasched_open_pool(int forked) {
  empty_pool();
  pool.forked = forked;
  pthread_atfork(0, 0, empty_pool);
}
