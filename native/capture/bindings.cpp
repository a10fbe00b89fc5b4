#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <system_error>

#include "allocations/cpu_allocator.h"
#include "capture/backend_call.h"
#include "capture/collections.h"
#include "capture/endings.h"
#include "capture/heartbeat.h"
#include "capture/kernel_files.h"
#include "capture/native_errors.h"
#include "capture/optimizer_frames.h"
#include "capture/shield.h"
#include "module.h"
#include "operators/span_marks.h"
#include "phases/evaluation_log.h"
#include "python/caught_errors.h"
#include "python/stacks.h"
#include "recorder/step_log.h"
#include "torch/boxed_reduce_op.h"
#include "torch/tensor_fields.h"
#include "torch/user_scopes.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

constexpr auto kBorrowed = nb::rv_policy::reference;
using FrameTuple = std::tuple<nb::bytes, int, nb::bytes>;

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Recorder& create_recorder(const nb::bytes& path, size_t bytes) {
  try {
    return Recorder::create(std::string(view(path)), bytes);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

StackId intern_frames(Recorder& recorder, const std::vector<FrameTuple>& outermost_first) {
  StackId id = 0;
  for (const auto& [file, line, function] : outermost_first) {
    id = recorder.stacks.intern({id, recorder.strings.intern_for_frame(view(file)),
                                 recorder.strings.intern_for_frame(view(function)), line},
                                StackPriority::kEvidence);
    if (!id) break;
  }
  return id;
}

RecordId write_record(Ring& ring, const nb::bytes& record, RecordId id) {
  if (record.size() != ring.record_words() * 8) throw nb::value_error("wrong size of record");
  return ring.write_words(id ? id : ring.claim(1), record.c_str(), ring.record_words());
}

void watch_errors_of(const std::vector<nb::type_object>& types,
                     const std::vector<nb::bytes>& ignored) {
  std::vector<PyTypeObject*> raw_types;
  for (const auto& type : types) raw_types.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
  std::vector<std::string> folders;
  for (const auto& folder : ignored) folders.emplace_back(view(folder));
  watch_caught_errors(raw_types, folders);
}

bool finish_step_natively(int64_t steps_finished) {
  finish_step(steps_finished);
  update_made();
  return log_tracked_level() || detailed();
}

void bind_recorder(nb::module_& module) {
  nb::class_<Ring>(module, "Ring")
      .def_prop_ro("capacity", &Ring::capacity)
      .def_prop_ro("head", &Ring::head)
      .def("write", &write_record)
      .def("push_text", [](Ring& ring, std::string_view text) { return push_text(ring, text); });

  nb::class_<Recorder>(module, "Recorder")
      .def_static("create", &create_recorder, kBorrowed)
      .def("activate", &Recorder::activate)
      .def("deactivate", &Recorder::deactivate)
      .def("close", &Recorder::close)
      .def_prop_ro("step", &Recorder::step)
      .def_prop_ro(
          "facts", [](Recorder& self) { return &self.facts; }, kBorrowed)
      .def_prop_ro(
          "notes", [](Recorder& self) { return &self.notes; }, kBorrowed)
      .def("intern", [](Recorder& self, nb::bytes text) { return self.strings.intern(view(text)); })
      .def("intern_frames", &intern_frames)
      .def("stack", &attributed_stack)
      .def("begin_span",
           [](Recorder& self, uint8_t kind, StringId name) {
             const RecordId span = self.begin_span(SpanKind{kind}, name, current_stack(self));
             if (SpanKind{kind} == SpanKind::kUser) mark_span_begin(self, span);
             return span;
           })
      .def("end_span",
           [](Recorder& self, RecordId span) {
             mark_span_end(span);
             self.end_span(span);
           })
      .def(
          "ring",
          [](Recorder& self, std::string name, size_t bytes, size_t capacity, std::string columns,
             bool kept) {
            const auto kind = kept ? SectionKind::kKept : SectionKind::kWrapping;
            return &self.file.ring({name, bytes, capacity, columns, kind});
          },
          kBorrowed);
}

void bind_collective_log(nb::module_& module) {
  nb::class_<CollectiveLog>(module, "CollectiveLog")
      .def_static(
          "create", [](Recorder& owner) { return new CollectiveLog(owner); }, kBorrowed)
      .def_prop_ro(
          "calls", [](CollectiveLog& self) { return &self.calls; }, kBorrowed)
      .def_prop_ro("newest", &CollectiveLog::newest)
      .def("add_group", &CollectiveLog::add_group)
      .def("join_group", &CollectiveLog::join_group)
      .def("retire_unobserved", &CollectiveLog::retire_unobserved)
      .def("issue",
           [](CollectiveLog& self, uint32_t group, uint8_t op, uint32_t call, int32_t peer,
              int32_t tag, uint16_t flags) {
             const StackId stack = attributed_stack(self.recorder);
             return self.issue({0, 0, 0, 0, group, call, stack, 0, 0, peer, tag, op, 0, flags});
           })
      .def("mark", [](CollectiveLog& self, RecordId id,
                      uint8_t state) { self.mark(id, CollectiveState{state}); })
      .def("hand_over", [](CollectiveLog& self, RecordId id, uint16_t flags) {
        std::optional<nb::gil_scoped_release> unlocked;
        if (flags & CollectiveRecord::kFollowed) unlocked.emplace();
        return BackendCall(self, id, flags);
      });
  nb::class_<BackendCall>(module, "BackendCall")
      .def(
          "__call__",
          [](BackendCall& self, nb::handle, bool raised) {
            std::optional<nb::gil_scoped_release> unlocked;
            if (self.marks_device()) unlocked.emplace();
            self.end(raised);
          },
          nb::arg().none(), nb::arg());
}

void bind(nb::module_& module) {
  bind_recorder(module);
  bind_collective_log(module);
  bind_shield(module);
  module.attr("TICKS_ARE_TSC") = kTicksAreTsc;
  module.def("now", &now);
  module.def("read_kernel_file", [](nb::bytes path) {
    const std::string text = read_kernel_file(path.c_str());
    return nb::bytes(text.data(), text.size());
  });
  module.def("hide_folders", &hide_folders);
  module.def("begin_steps", [](int detail) { begin_steps(static_cast<Detail>(detail)); });
  module.def("end_steps", &end_steps);
  module.def("finish_step", &finish_step_natively);
  module.def("count_optimizer_steps", &count_optimizer_steps);
  module.def("detailed", &detailed);
  module.def("start_heartbeat", &start_heartbeat);
  module.def("stop_heartbeat", &stop_heartbeat);
  module.def("set_sampling", &set_sampling);
  module.def("on_collection", &on_collection);
  module.def("watch_caught_errors", &watch_errors_of);
  module.def("unwatch_caught_errors", &unwatch_caught_errors);
  module.def("watch_native_errors", &watch_native_errors);
  module.def("watch_endings", &watch_endings);
  module.def("unwatch_signals", &unwatch_signals);
  module.def("note_exit", &note_exit);
  module.def("note_exit_request", &note_exit_request);
  // A ScriptObject's hash is the address of its C++ object.
  module.def("reduce_op_in",
             [](nb::handle boxed) { return torch_abi::reduce_op_in(nb::hash(boxed)); });
  module.def("find_tensor_fields", &torch_abi::find_tensor_fields);
  module.def("start_user_scopes", &start_user_scopes);
  module.def("stop_user_scopes", &stop_user_scopes);
}

const Submodule kRegistered("capture", &bind);

}  // namespace
}  // namespace rankscope
