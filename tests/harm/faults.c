/* Preloaded into a job, it stalls a folder or steps the wall clock for that job alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Calls on paths in STALLED_FOLDER block for as long as somebody holds a lock on STALL_GATE. */
static void pass_gate(const char* path) {
  const char* folder = getenv("STALLED_FOLDER");
  if (!folder || !path || strncmp(path, folder, strlen(folder)) != 0) return;
  const int gate = syscall(SYS_openat, AT_FDCWD, getenv("STALL_GATE"), O_RDONLY | O_CLOEXEC);
  while (gate >= 0 && flock(gate, LOCK_SH) != 0) {
  }
  close(gate);
}

/* Each of these takes a path and at most two more arguments, which travel in registers. */
#define GATED(name)                                                        \
  long gated_##name(const char* path, long second, long third) asm(#name); \
  long gated_##name(const char* path, long second, long third) {           \
    long (*real)(const char*, long, long) = dlsym(RTLD_NEXT, #name);       \
    pass_gate(path);                                                       \
    return real(path, second, third);                                      \
  }

GATED(open)
GATED(open64)
GATED(opendir)
GATED(stat64)
GATED(lstat64)
GATED(statvfs64)
GATED(mkdir)
GATED(rename)
GATED(unlink)

/* Waits as on a stalled mount: a fatal signal ends the wait, and no handler can run during it. */
void wait_killably(void) {
  if (vfork() == 0) {
    char byte;
    (void)!write(STDOUT_FILENO, "stalled\n", 8);
    (void)!read(STDIN_FILENO, &byte, 1);
    _exit(0);
  }
}

long wall_clock_step_s = 0; /* the job sets it through ctypes */

int clock_gettime(clockid_t clock, struct timespec* time) {
  const int result = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += wall_clock_step_s;
  return result;
}
