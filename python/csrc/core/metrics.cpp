#include "core/bindings.h"
#include "core/group_owner.h"

namespace opdock_torch {
namespace {

class Metrics {
  public:
    Metrics() { check(api().opdock_metrics_create(&handle_)); }
    Metrics(const Metrics &) = delete;
    ~Metrics() { api().opdock_metrics_destroy(handle_); }

    void declare(const char *name, int32_t kind) { check(api().opdock_metrics_declare(handle_, name, kind)); }
    void count(const char *name, int64_t amount) { check(api().opdock_metrics_add(handle_, name, amount)); }

    void record(const char *name, double value, double weight) {
        check(api().opdock_metrics_record(handle_, name, value, weight));
    }

    void reduce(GroupOwner *owner) {
        // Thrown outside `with_group`, which would end the group: it outlives declarations that differ.
        opdock_status status = OPDOCK_OK;
        const auto over = [&](opdock_group *group) { status = api().opdock_metrics_reduce(handle_, group); };
        owner ? owner->with_group(c10::kCPU, over) : over(nullptr);
        check(status);
    }

    pybind11::tuple describe(const char *name) const {
        auto info = sized<opdock_metric_info>();
        check(api().opdock_metrics_describe(handle_, name, &info));
        return pybind11::make_tuple(info.value, info.weight, info.count, info.total, info.per_second, info.seconds);
    }

  private:
    opdock_metrics *handle_ = nullptr;
};

} // namespace

void bind_metrics(pybind11::module_ &module) {
    pybind11::class_<Metrics>(module, "Metrics")
        .def(pybind11::init())
        .def("declare", &Metrics::declare)
        .def("count", &Metrics::count)
        .def("record", &Metrics::record)
        .def("reduce", &Metrics::reduce, pybind11::call_guard<pybind11::gil_scoped_release>())
        .def("describe", &Metrics::describe);
}

} // namespace opdock_torch
