#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace rankscope {

// A thread that never takes a signal meant for the job. Throws std::system_error.
template <class Work>
std::thread background_thread(const char* name, Work work) {
  struct RestoredMask {
    sigset_t mask;
    ~RestoredMask() { pthread_sigmask(SIG_SETMASK, &mask, nullptr); }
  } earlier;
  sigset_t blocked;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGBUS);  // blocked, a fault in the dump's mapping would kill the process
  pthread_sigmask(SIG_SETMASK, &blocked, &earlier.mask);
  return std::thread([name, work] {
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

template <class Work>
void start_background_thread(const char* name, Work work) {
  background_thread(name, work).detach();
}

}  // namespace rankscope
