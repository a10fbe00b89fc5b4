// Shows the checks each operator call with its tensors, through RecordFunction.
//
// Unlike a dispatch mode it sees every thread, and torch takes the same paths with it as without,
// in eager and in compiled code. It takes the GIL only when a check has something to say.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>

#include "recorder/recorder.h"
#include "torch/abi.h"
#include "values/operand.h"

namespace rankscope::values {

enum class Role : uint8_t {  // as in tap/operators.py
  kIgnored,
  kTransparent,
  kCompute,
  kAllocate,
  kReadByHost,
  kSeed,
  kRebind,
  kFunctional,
  kWait,
  kBackwardNode,
  kCompiled,
};

struct Operator {
  uint32_t number = 0;  // under which Python knows it
  std::string name;
  Role role = Role::kTransparent;
  uint8_t results = 0;
  bool writes = false;
  bool draws = false;              // from a generator
  uint8_t meaningful_results = 0;  // the others are workspace, which may hold anything
  std::vector<Use> uses;
};

struct Call {
  const Operator* op;
  const Operator* outermost;  // what the job called, such as `linear` around `addmm`
  std::vector<Operand> arguments;
  std::vector<Operand> results;
  size_t meaningful_results;  // how many of them, from the first
  BoxedRange boxed;           // all arguments; only valid as the call begins
  bool has_non_finite_scalar;
  // False for a boxed call, whose kernel may free the arguments before the call ends.
  bool arguments_outlive;
};

// Any hook may be null. They run on the calling thread, without the GIL.
struct Check {
  void (*begin)(Recorder&, const Call&);
  void (*end)(Recorder&, const Call&);
  void (*after_any)(Recorder&, const Operator& outermost);  // also for views and composites
  void (*announce)(Recorder&, const Operator&);             // kBackwardNode and kCompiled
};

// A Python function that is never released, since another thread may be about to call it.
class Callback {
 public:
  void set(nanobind::handle function) { function_ = function.inc_ref().ptr(); }
  nanobind::handle get() const { return function_.load(); }

 private:
  std::atomic<PyObject*> function_{nullptr};
};

// These need the GIL. `describe(name, overload)` returns a `Description` of
// tap/operators.py.
void set_describer(nanobind::handle describe);
void add_check(const Check& check, bool needs_results);
void remove_check(const Check& check);
// Calls `inspect(address of the RecordFunction)` as operators on this thread begin and end.
void probe(nanobind::handle work, nanobind::handle inspect);

// While one lives, the checks do not see this thread's operators.
class Unobserved {
 public:
  Unobserved();
  ~Unobserved();
};

// False on a backend's worker, at exit, and for our own operators.
bool is_observed();
bool inside_functional_collective();
bool inside_operator();

// Runs `work` with the GIL, unobserved. What it raises, such as a Ctrl-C, is passed on to the job.
void with_python(void (*work)(void*), void* context);

template <class Work>
void with_python(Work work) {
  with_python([](void* context) { (*static_cast<Work*>(context))(); }, &work);
}

}  // namespace rankscope::values
