#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace rankscope {

// A detached thread that never takes a signal meant for the job. Throws std::system_error.
template <class Work>
void start_background_thread(const char* name, Work work) {
  struct RestoredMask {
    sigset_t mask;
    ~RestoredMask() { pthread_sigmask(SIG_SETMASK, &mask, nullptr); }
  } earlier;
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &earlier.mask);
  std::thread([name, work] {
    pthread_setname_np(pthread_self(), name);
    work();
  }).detach();
}

}  // namespace rankscope
