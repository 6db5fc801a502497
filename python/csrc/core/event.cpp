#include "core/bindings.h"
#include "core/context.h"
#include "core/devices.h"

#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

// The work queued so far beside a tensor. Unlike a wait for torch's events, one for this reports a kernel's failure.
class RecordedEvent {
  public:
    explicit RecordedEvent(const at::Tensor &beside) : event_(device_behind(beside.device())) {
        check(api().opdock_event_record(Context(beside.device()), event_.get()));
    }

    void wait() const { event_.synchronize(); }

  private:
    opdock::Event event_;
};

} // namespace

void bind_event(py::module_ &module) {
    py::class_<RecordedEvent>(module, "RecordedEvent")
        .def(py::init<const at::Tensor &>(), Unlocked())
        .def("wait", &RecordedEvent::wait, Unlocked());
}

} // namespace opdock_torch
