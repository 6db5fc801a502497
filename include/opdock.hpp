// opdock for C++17 programs that `dlopen` it: call `opdock::load` once in each module, then use the classes below,
// which free what they own and throw `opdock::Error`. What is in `detail` is not part of the API.
// Any C function is at hand as `opdock::check(opdock::api().opdock_name(...))`.

#ifndef OPDOCK_HPP
#define OPDOCK_HPP

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "opdock.h"

namespace opdock {

// ---- 1. Loading and errors ------------------------------------------------------------------------------------------
//
// `load` fills a table with the library's functions, which `api` gives. `check` turns a status into an exception, and
// `guard` turns an exception back into a status.

class Error : public std::runtime_error {
public:
    Error(opdock_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    opdock_status status() const noexcept { return status_; }

private:
    opdock_status status_;
};

// Named for the version, so that modules built with different versions of this header share neither code nor table.
#define OPDOCK_NAMESPACE_OF(major, minor) abi_##major##_##minor
#define OPDOCK_NAMESPACE(major, minor) OPDOCK_NAMESPACE_OF(major, minor)
inline namespace OPDOCK_NAMESPACE(OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR) {
#undef OPDOCK_NAMESPACE
#undef OPDOCK_NAMESPACE_OF

// Every function of opdock.h, under its own name.
struct Api {
#define OPDOCK_MEMBER(name) decltype(&::name) name;
    OPDOCK_FUNCTIONS(OPDOCK_MEMBER)
#undef OPDOCK_MEMBER
};

namespace detail {

inline Api table;
inline std::atomic<void *> library;
inline std::mutex loading;

template <typename Function>
void resolve(void *library, const std::string &path, const char *name, Function &function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (!function) throw Error(OPDOCK_LOAD_FAILED, path + " does not export " + name + ", so it is not libopdock");
}

inline void check_version(const std::string &path, int64_t major, int64_t minor) {
    if (major == OPDOCK_ABI_MAJOR && minor >= OPDOCK_ABI_MINOR) return;
    const std::string found = std::to_string(major) + "." + std::to_string(minor);
    const std::string needed = std::to_string(OPDOCK_ABI_MAJOR) + "." + std::to_string(OPDOCK_ABI_MINOR);
    throw Error(OPDOCK_VERSION_MISMATCH, path + " has ABI version " + found + ", but this program needs " + needed);
}

}  // namespace detail

// Loads the library for the rest of the process. Loading the same file again is harmless.
inline void load(const std::string &path = "libopdock.so.1") {
    std::lock_guard<std::mutex> lock(detail::loading);
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw Error(OPDOCK_LOAD_FAILED, dlerror());
    if (detail::library == library) return;
    if (detail::library) throw Error(OPDOCK_ALREADY_EXISTS, "cannot load " + path + ": another libopdock is loaded");

    // The version comes first, so that an older library is named as such and not by a function that it lacks.
    Api table{};
    detail::resolve(library, path, "opdock_abi_major", table.opdock_abi_major);
    detail::resolve(library, path, "opdock_abi_minor", table.opdock_abi_minor);
    detail::check_version(path, table.opdock_abi_major(), table.opdock_abi_minor());
#define OPDOCK_RESOLVE(name) detail::resolve(library, path, #name, table.name);
    OPDOCK_FUNCTIONS(OPDOCK_RESOLVE)
#undef OPDOCK_RESOLVE
    detail::table = table;
    detail::library = library;
}

inline const Api &api() {
    if (!detail::library) throw Error(OPDOCK_LOAD_FAILED, "call opdock::load first");
    return detail::table;
}

inline void check(opdock_status status) {
    if (status != OPDOCK_OK) throw Error(status, api().opdock_last_error());
}

// The body of a callback: an exception becomes a status and a message, since none may reach the library.
template <typename Body>
opdock_status guard(Body &&body) noexcept {
    try {
        body();
        return OPDOCK_OK;
    } catch (const Error &error) {
        return detail::table.opdock_fail(error.status(), error.what());
    } catch (const std::bad_alloc &error) {
        return detail::table.opdock_fail(OPDOCK_OUT_OF_MEMORY, error.what());
    } catch (const std::exception &error) {
        return detail::table.opdock_fail(OPDOCK_INTERNAL, error.what());
    } catch (...) {
        return detail::table.opdock_fail(OPDOCK_INTERNAL, "a callback threw something that is not a std::exception");
    }
}

// A struct of zeros with its `struct_size` set.
template <typename Struct>
Struct sized() {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

namespace detail {

// Calls a C function whose last parameter is its result, which starts as `out`.
template <typename Out, typename Function, typename... Arguments>
Out fetch(Out out, Function function, Arguments... arguments) {
    check(function(arguments..., &out));
    return out;
}

template <typename Handle, opdock_status (*Api::*destroy)(Handle *)>
struct Destroy {
    void operator()(Handle *handle) const noexcept { (table.*destroy)(handle); }
};

template <typename Handle, opdock_status (*Api::*destroy)(Handle *)>
using Owned = std::unique_ptr<Handle, Destroy<Handle, destroy>>;

}  // namespace detail

// Loads an adapter that the library does not find by itself.
inline opdock_adapter_info load_adapter(const std::string &path) {
    const int64_t index = detail::fetch(int64_t{}, api().opdock_adapter_load, path.c_str());
    return detail::fetch(sized<opdock_adapter_info>(), api().opdock_adapter_describe, index);
}

// ---- 2. Devices, streams and events ---------------------------------------------------------------------------------
//
// A `Context` says where work runs: on which device, and on which of its streams.

class Device {
public:
    explicit Device(const std::string &name)
        : Device(detail::fetch<const opdock_device *>({}, api().opdock_device_find, name.c_str())) {}
    explicit Device(const opdock_device *handle)
        : handle_(handle), info_(detail::fetch(sized<opdock_device_info>(), api().opdock_device_describe, handle)) {}

    const opdock_device *get() const { return handle_; }
    const opdock_device_info &info() const { return info_; }

private:
    const opdock_device *handle_;
    opdock_device_info info_;
};

class Stream {
public:
    explicit Stream(const Device &device)
        : handle_(detail::fetch<opdock_stream *>({}, api().opdock_stream_create, device.get())) {}
    // Wraps a stream that the framework owns.
    Stream(const Device &device, void *native)
        : handle_(detail::fetch<opdock_stream *>({}, api().opdock_stream_import, device.get(), native)) {}

    const opdock_stream *get() const { return handle_.get(); }

private:
    detail::Owned<opdock_stream, &Api::opdock_stream_destroy> handle_;
};

// A device and one of its streams, which must outlive the context and its buffers. Set the other fields as needed.
struct Context : opdock_context {
    explicit Context(const Device &on) : opdock_context(sized<opdock_context>()) { device = on.get(); }
    Context(const Device &on, const Stream &queue) : Context(on) { stream = queue.get(); }

    void synchronize() const { check(api().opdock_context_synchronize(this)); }
};

class Event {
public:
    explicit Event(const Device &device)
        : handle_(detail::fetch<opdock_event *>({}, api().opdock_event_create, device.get())) {}

    opdock_event *get() const { return handle_.get(); }
    void record(const Context &context) { check(api().opdock_event_record(&context, get())); }
    // Makes later work on the context's stream wait for this event.
    void wait(const Context &context) const { check(api().opdock_event_wait(&context, get())); }
    bool done() const { return detail::fetch(int32_t{}, api().opdock_event_query, get()) != 0; }
    void synchronize() const { check(api().opdock_event_synchronize(get())); }
    double seconds_until(const Event &end) const {
        return detail::fetch(0.0, api().opdock_event_elapsed, get(), end.get());
    }

private:
    detail::Owned<opdock_event, &Api::opdock_event_destroy> handle_;
};

// ---- 3. Memory ------------------------------------------------------------------------------------------------------
//
// A `Buffer` owns bytes on a device, and a `Tensor` gives them a dtype and a shape. A framework that has tensors of its
// own needs neither.

// An allocation, freed in the order of the stream that it was made for.
class Buffer {
public:
    Buffer(const Context &context, uint64_t bytes, int32_t memory = OPDOCK_MEMORY_DEVICE)
        : base_(detail::fetch<void *>({}, api().opdock_memory_allocate, &context, bytes, uint64_t{0}, memory),
                Free{context, memory}),
          bytes_(bytes) {}

    void *get() const { return base_.get(); }
    uint64_t bytes() const { return bytes_; }

    // Both copies wait until they are complete.
    void write(const void *from, uint64_t bytes, uint64_t offset = 0) const {
        check_range(offset, bytes);
        copy(get(), offset, from, 0, bytes, OPDOCK_COPY_TO_DEVICE);
    }
    void read(void *to, uint64_t bytes, uint64_t offset = 0) const {
        check_range(offset, bytes);
        copy(to, 0, get(), offset, bytes, OPDOCK_COPY_TO_HOST);
    }

private:
    struct Free {
        Context context;
        int32_t memory;
        void operator()(void *base) const noexcept { detail::table.opdock_memory_free(&context, base, memory); }
    };

    void check_range(uint64_t offset, uint64_t bytes) const {
        if (offset <= bytes_ && bytes <= bytes_ - offset) return;
        throw Error(OPDOCK_INVALID_ARGUMENT, std::to_string(bytes) + " bytes at offset " + std::to_string(offset) +
                                                 " do not fit a buffer of " + std::to_string(bytes_));
    }

    void copy(void *to, uint64_t to_offset, const void *from, uint64_t from_offset, uint64_t bytes,
              int32_t direction) const {
        const Free &owner = base_.get_deleter();
        if (owner.memory == OPDOCK_MEMORY_PINNED) {
            owner.context.synchronize();
            if (bytes == 0) return;
            std::memcpy(static_cast<char *>(to) + to_offset, static_cast<const char *>(from) + from_offset, bytes);
            return;
        }
        check(api().opdock_memory_copy(&owner.context, to, to_offset, from, from_offset, bytes, direction));
        owner.context.synchronize();
    }

    std::unique_ptr<void, Free> base_;
    uint64_t bytes_;
};

// A row-major tensor in memory of its own, which its copies share. For memory that you own, pass an `opdock_tensor *`.
class Tensor {
public:
    Tensor(const Context &context, opdock_dtype dtype, std::vector<int64_t> shape)
        : storage_(std::make_shared<Storage>(context, dtype, std::move(shape))) {}
    template <typename Element>
    Tensor(const Context &context, opdock_dtype dtype, std::vector<int64_t> shape, const std::vector<Element> &values)
        : Tensor(context, dtype, std::move(shape)) {
        write(values);
    }

    const opdock_tensor *get() const { return &storage_->tensor; }
    const std::vector<int64_t> &shape() const { return storage_->shape; }
    const Buffer &buffer() const { return storage_->buffer; }

    template <typename Element>
    void write(const std::vector<Element> &values) const {
        const uint64_t count = count_of<Element>();
        if (values.size() != count) {
            throw Error(OPDOCK_INVALID_ARGUMENT,
                        "expected " + std::to_string(count) + " values, got " + std::to_string(values.size()));
        }
        buffer().write(values.data(), buffer().bytes());
    }

    template <typename Element>
    std::vector<Element> read() const {
        std::vector<Element> values(count_of<Element>());
        buffer().read(values.data(), buffer().bytes());
        return values;
    }

private:
    struct Storage {
        Storage(const Context &context, opdock_dtype dtype, std::vector<int64_t> sizes)
            : shape(std::move(sizes)), strides(shape.size()), buffer(context, lay_out(dtype)) {
            tensor.data = buffer.get();
            tensor.device = Device(context.device).info().location;
            tensor.ndim = static_cast<int32_t>(shape.size());
            tensor.dtype = dtype;
            tensor.shape = shape.data();
            tensor.strides = strides.data();
        }

        // Fills in the strides and gives the size in bytes.
        uint64_t lay_out(opdock_dtype dtype) {
            int64_t count = 1, bytes = 0;
            bool bad = false;
            for (size_t dim = shape.size(); dim-- > 0;) {
                strides[dim] = count;
                bad |= shape[dim] < 0 || __builtin_mul_overflow(count, shape[dim], &count);
            }
            bad |= __builtin_mul_overflow(count, int64_t{dtype.bits / 8}, &bytes);
            if (bad) throw Error(OPDOCK_INVALID_ARGUMENT, "the tensor's shape is negative or its size overflows");
            return static_cast<uint64_t>(bytes);
        }

        std::vector<int64_t> shape, strides;
        Buffer buffer;
        opdock_tensor tensor{};
    };

    template <typename Element>
    uint64_t count_of() const {
        if (8 * sizeof(Element) == get()->dtype.bits) return buffer().bytes() / sizeof(Element);
        throw Error(OPDOCK_INVALID_ARGUMENT, "the tensor's elements have " + std::to_string(get()->dtype.bits) +
                                                 " bits, not " + std::to_string(8 * sizeof(Element)));
    }

    std::shared_ptr<const Storage> storage_;
};

// ---- 4. Groups and metrics ------------------------------------------------------------------------------------------
//
// A `Group` is passed to collectives, which are operators like any other. `Metrics` reduces figures over a group.

class Group {
public:
    // Joins the launcher's ranks. Without a launcher there is one rank.
    explicit Group(const opdock_group_desc &desc = sized<opdock_group_desc>())
        : Group(detail::fetch<opdock_group *>({}, api().opdock_group_create, &desc)) {}

    opdock_group *get() const { return handle_.get(); }
    opdock_group_info info() const {
        return detail::fetch(sized<opdock_group_info>(), api().opdock_group_describe, get());
    }
    int64_t rank() const { return detail::fetch(int64_t{}, api().opdock_group_rank, get()); }
    int64_t size() const { return detail::fetch(int64_t{}, api().opdock_group_size, get()); }
    void attach(const Device &device) { opdock::check(api().opdock_group_attach(get(), device.get())); }
    // With a negative `color`, the result's `get()` is null.
    Group split(int64_t color, int64_t key) {
        return Group(detail::fetch<opdock_group *>({}, api().opdock_group_split, get(), color, key));
    }
    Group shrink(double wait_seconds = 0) {
        return Group(detail::fetch<opdock_group *>({}, api().opdock_group_shrink, get(), wait_seconds));
    }
    void abort(const std::string &reason) { opdock::check(api().opdock_group_abort(get(), reason.c_str())); }
    void set_timeout(double seconds) { opdock::check(api().opdock_group_set_timeout(get(), seconds)); }
    // Throws the failure that has ended the group, if any.
    void check() const { opdock::check(api().opdock_group_check(get())); }

private:
    explicit Group(opdock_group *handle) : handle_(handle) {}

    detail::Owned<opdock_group, &Api::opdock_group_destroy> handle_;
};

class Metrics {
public:
    Metrics() : handle_(detail::fetch<opdock_metrics *>({}, api().opdock_metrics_create)) {}

    opdock_metrics *get() const { return handle_.get(); }
    void declare(const char *name, int32_t kind) { check(api().opdock_metrics_declare(get(), name, kind)); }
    void add(const char *name, int64_t amount) { check(api().opdock_metrics_add(get(), name, amount)); }
    void record(const char *name, double value, double weight = 1) {
        check(api().opdock_metrics_record(get(), name, value, weight));
    }
    // `group` may be null.
    void reduce(opdock_group *group) { check(api().opdock_metrics_reduce(get(), group)); }
    opdock_metric_info operator[](const char *name) const {
        return detail::fetch(sized<opdock_metric_info>(), api().opdock_metrics_describe, get(), name);
    }

private:
    detail::Owned<opdock_metrics, &Api::opdock_metrics_destroy> handle_;
};

// ---- 5. Operators ---------------------------------------------------------------------------------------------------
//
// An `Op` is called like a function: `all_reduce(context, group, input, output, OPDOCK_REDUCE_SUM)`.

// One argument of a call. It refers to the value it was made from.
class Argument {
public:
    Argument(std::nullptr_t) {}
    template <typename Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
    Argument(Integer value)
        : type_(OPDOCK_TYPE_I64), integer_(static_cast<int64_t>(value)), real_(static_cast<double>(value)) {}
    Argument(double value) : type_(OPDOCK_TYPE_F64), real_(value) {}
    Argument(const opdock_tensor *tensor) : type_(OPDOCK_TYPE_TENSOR), pointer_(tensor) {}
    Argument(const opdock_scalar *scalar) : type_(OPDOCK_TYPE_SCALAR), pointer_(scalar) {}
    Argument(const opdock_group *group) : type_(OPDOCK_TYPE_GROUP), pointer_(group) {}
    Argument(const opdock_program *program) : type_(OPDOCK_TYPE_PROGRAM), pointer_(program) {}
    Argument(const char *text) : type_(OPDOCK_TYPE_STRING), pointer_(text) {}
    Argument(const std::vector<int64_t> &items) : Argument(OPDOCK_TYPE_I64_LIST, items) {}
    Argument(const std::vector<double> &items) : Argument(OPDOCK_TYPE_F64_LIST, items) {}
    Argument(const std::vector<const opdock_tensor *> &items) : Argument(OPDOCK_TYPE_TENSOR_LIST, items) {}
    // A `Tensor`, a `Group` or a `Program`.
    template <typename Wrapper, typename = decltype(std::declval<const Wrapper &>().get())>
    Argument(const Wrapper &wrapper) : Argument(wrapper.get()) {}

    // Writes the value into the slot of an argument of that `OPDOCK_TYPE_*`, and gives false if it is of another type.
    // An integer serves as a float, and `nullptr` as any pointer.
    bool to_slot(int32_t type, uint64_t &slot) const {
        if (type == OPDOCK_TYPE_F64) {
            std::memcpy(&slot, &real_, sizeof slot);
            return type_ == OPDOCK_TYPE_F64 || type_ == OPDOCK_TYPE_I64;
        }
        if (type == OPDOCK_TYPE_I64) {
            slot = static_cast<uint64_t>(integer_);
            return type_ == OPDOCK_TYPE_I64;
        }
        const bool is_list = list_.struct_size != 0;
        slot = reinterpret_cast<uintptr_t>(is_list ? &list_ : pointer_);
        return type_ == type || type_ == null_type;
    }

private:
    template <typename Item>
    Argument(int32_t type, const std::vector<Item> &items)
        : type_(type), list_{sizeof list_, static_cast<int64_t>(items.size()), items.data()} {}

    static constexpr int32_t null_type = 0;

    int32_t type_ = null_type;
    int64_t integer_ = 0;
    double real_ = 0;
    const void *pointer_ = nullptr;
    opdock_list list_{};
};

// A kernel or a validator. `args` is a size and then the slots. It throws to fail, or `OPDOCK_UNSUPPORTED` to decline.
using Kernel = std::function<void(const opdock_call &call, const void *args)>;

// An operator. Find it once and keep it: a call then allocates nothing.
class Op {
public:
    explicit Op(const std::string &name)
        : Op(detail::fetch<const opdock_op *>({}, api().opdock_op_find, name.c_str())) {}
    explicit Op(const opdock_op *handle)
        : handle_(handle), info_(detail::fetch(sized<opdock_op_info>(), api().opdock_op_describe, handle)) {
        for (int64_t index = 0; index < info_.argument_count; index++) types_[index] = argument(index).value_type;
    }

    static Op define(const std::string &schema, Kernel validate = nullptr) {
        auto desc = sized<opdock_op_desc>();
        desc.schema = schema.c_str();
        if (validate) desc.validate = adopt(std::move(validate), desc);
        return Op(detail::fetch<const opdock_op *>({}, api().opdock_op_define, &desc));
    }

    // `args_size` is the size of the arguments that the kernel reads. A null `device_kind` makes it the composite.
    void register_kernel(const char *device_kind, uint64_t args_size, Kernel kernel, uint64_t flags = 0,
                         uint64_t opcodes = 0) const {
        auto desc = sized<opdock_kernel_desc>();
        desc.op = info_.name;
        desc.device_kind = device_kind;
        desc.args_size = args_size;
        desc.flags = flags;
        desc.opcodes = opcodes;
        desc.run = adopt(std::move(kernel), desc);
        check(api().opdock_kernel_register(&desc));
    }

    const opdock_op *get() const { return handle_; }
    const opdock_op_info &info() const { return info_; }
    opdock_argument_info argument(int64_t index) const {
        return detail::fetch(sized<opdock_argument_info>(), api().opdock_op_argument_describe, handle_, index);
    }
    opdock_route_info route(const Device &device) const {
        return detail::fetch(sized<opdock_route_info>(), api().opdock_op_route_describe, handle_, device.get());
    }

    // Takes the arguments in schema order, with `nullptr` for one that is absent or new.
    template <typename... Values>
    void operator()(const opdock_context &context, const Values &...values) const {
        static_assert(sizeof...(values) <= OPDOCK_MAX_ARGUMENTS, "too many arguments");
        // The last entry keeps the array from being empty.
        const Argument arguments[] = {Argument(values)..., nullptr};
        uint64_t args[1 + sizeof...(values)] = {8 + 8 * sizeof...(values)};
        for (int64_t index = 0; index < int64_t{sizeof...(values)}; index++) {
            if (index >= info_.argument_count || !arguments[index].to_slot(types_[index], args[1 + index])) {
                throw Error(OPDOCK_INVALID_ARGUMENT,
                            "argument " + std::to_string(index) + " does not fit " + info_.schema);
            }
        }
        check(api().opdock_dispatch(handle_, &context, args));
    }

private:
    // Hands `kernel` over to the library through `desc`, and gives the C function that calls it.
    template <typename Desc>
    static opdock_kernel_fn adopt(Kernel kernel, Desc &desc) {
        desc.user = new Kernel(std::move(kernel));
        desc.release = [](void *user) { delete static_cast<Kernel *>(user); };
        return [](void *user, const opdock_call *call, const void *args) {
            return guard([&] { (*static_cast<Kernel *>(user))(*call, args); });
        };
    }

    const opdock_op *handle_;
    opdock_op_info info_;
    int32_t types_[OPDOCK_MAX_ARGUMENTS] = {};
};

// ---- 6. Programs ----------------------------------------------------------------------------------------------------
//
// Since 1.1. A `ProgramBuilder` turns C++ expressions into a `Program`, which runs on any device:
//
//     opdock::ProgramBuilder builder;
//     const opdock::Expr x = builder.load(0, OPDOCK_BF16), slope = builder.scalar(0, OPDOCK_F32);
//     builder.store(0, OPDOCK_BF16, where(x > 0, x, x * slope));
//     const opdock::Program leaky_relu = builder.finish();
//     leaky_relu.map(context, {input.get()}, {output.get()}, opdock::reals({0.01}));

// The numbers that a call gives a program, as `opdock_map_args` describes them.
struct ProgramNumbers {
    std::vector<int64_t> integers;
    std::vector<double> reals;
    std::vector<int64_t> counters;
};

inline ProgramNumbers reals(std::vector<double> values) { return {{}, std::move(values), {}}; }

// Permanent, and cheap to copy. Make it once and keep it.
class Program {
public:
    using Tensors = std::vector<const opdock_tensor *>;

    explicit Program(const std::vector<opdock_instruction> &instructions)
        : handle_(detail::fetch<const opdock_program *>({}, api().opdock_program_create, instructions.data(),
                                                        static_cast<int64_t>(instructions.size()))) {}

    const opdock_program *get() const { return handle_; }

    void map(const opdock_context &context, const Tensors &inputs, const Tensors &outputs,
             const ProgramNumbers &numbers = {}) const {
        static const Op op("map");
        op(context, handle_, inputs, numbers.integers, numbers.reals, numbers.counters, outputs);
    }

    // `reduction` is an `OPDOCK_REDUCE_*` value. The outputs have a size of 1 in each of `dimensions`.
    void reduce(const opdock_context &context, int64_t reduction, const std::vector<int> &dimensions,
                const Tensors &inputs, const Tensors &outputs, const ProgramNumbers &numbers = {},
                const opdock_tensor *positions = nullptr) const {
        static const Op op("map_reduce");
        int64_t bits = 0;
        for (const int dimension : dimensions) {
            if (dimension < 0 || dimension >= OPDOCK_MAX_DIMS) {
                throw Error(OPDOCK_INVALID_ARGUMENT, "there is no dimension " + std::to_string(dimension));
            }
            bits |= int64_t{1} << dimension;
        }
        op(context, handle_, inputs, numbers.integers, numbers.reals, numbers.counters, reduction, bits, outputs,
           positions);
    }

private:
    const opdock_program *handle_;
};

// The type in which a program computes with elements of `dtype`.
inline opdock_dtype widened(opdock_dtype dtype) {
    if (dtype.bits >= 32 || dtype.code == OPDOCK_DTYPE_BOOL) return dtype;
    return dtype.code == OPDOCK_DTYPE_INT || dtype.code == OPDOCK_DTYPE_UINT ? OPDOCK_I32 : OPDOCK_F32;
}

// A value in a program, valid while its builder lives. Operands must have one type: nothing is promoted, so use `cast`.
// A C++ number converts to an `Expr`, and becomes a constant of the other operand's type.
class Expr {
public:
    template <typename Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
    Expr(Number number) : real_(static_cast<double>(number)), is_integer_(std::is_integral_v<Number>) {
        if constexpr (std::is_integral_v<Number>) integer_ = static_cast<int64_t>(number);
    }

    // Never a narrow type. A C++ number has none yet.
    opdock_dtype dtype() const { return dtype_; }
    bool is_float() const { return dtype_.code == OPDOCK_DTYPE_FLOAT; }

    // `other`, as a constant of this value's type if it is a C++ number.
    Expr like(const Expr &other) const { return other.in(code(), dtype_); }

    Expr cast(opdock_dtype to) const {
        return opdock_dtype_equal(to, dtype_) ? *this : emit(code(), OPDOCK_OPCODE_CAST, to, {*this});
    }
    Expr bitcast(opdock_dtype to) const { return emit(code(), OPDOCK_OPCODE_BITCAST, to, {*this}); }

#define OPDOCK_UNARY(name, opcode) \
    friend Expr name(const Expr &a) { return emit(a.code(), OPDOCK_OPCODE_##opcode, a.dtype_, {a}); }
#define OPDOCK_BINARY(name, opcode) \
    friend Expr name(const Expr &a, const Expr &b) { return binary(OPDOCK_OPCODE_##opcode, a, b); }
    OPDOCK_BINARY(operator+, ADD)
    OPDOCK_BINARY(operator-, SUBTRACT)
    OPDOCK_BINARY(operator*, MULTIPLY)
    OPDOCK_BINARY(operator/, DIVIDE)
    OPDOCK_BINARY(operator%, REMAINDER)
    OPDOCK_BINARY(operator&, AND)
    OPDOCK_BINARY(operator|, OR)
    OPDOCK_BINARY(operator^, XOR)
    OPDOCK_BINARY(operator<<, SHIFT_LEFT)
    OPDOCK_BINARY(operator>>, SHIFT_RIGHT)
    OPDOCK_BINARY(minimum, MINIMUM)
    OPDOCK_BINARY(maximum, MAXIMUM)
    OPDOCK_BINARY(pow, POW)
    OPDOCK_BINARY(atan2, ATAN2)
    OPDOCK_UNARY(operator-, NEGATE)
    OPDOCK_UNARY(operator~, NOT)
    OPDOCK_UNARY(abs, ABS)
    OPDOCK_UNARY(floor, FLOOR)
    OPDOCK_UNARY(ceil, CEIL)
    OPDOCK_UNARY(trunc, TRUNC)
    OPDOCK_UNARY(rint, RINT)
    OPDOCK_UNARY(sqrt, SQRT)
    OPDOCK_UNARY(exp, EXP)
    OPDOCK_UNARY(expm1, EXPM1)
    OPDOCK_UNARY(log, LOG)
    OPDOCK_UNARY(log1p, LOG1P)
    OPDOCK_UNARY(sin, SIN)
    OPDOCK_UNARY(cos, COS)
    OPDOCK_UNARY(tan, TAN)
    OPDOCK_UNARY(tanh, TANH)
    OPDOCK_UNARY(erf, ERF)
    OPDOCK_UNARY(erfc, ERFC)
    OPDOCK_UNARY(lgamma, LGAMMA)
#undef OPDOCK_UNARY
#undef OPDOCK_BINARY

    // These give bool.
    friend Expr operator<(const Expr &a, const Expr &b) { return compare(OPDOCK_OPCODE_LESS, a, b); }
    friend Expr operator<=(const Expr &a, const Expr &b) { return compare(OPDOCK_OPCODE_LESS_EQUAL, a, b); }
    friend Expr operator==(const Expr &a, const Expr &b) { return compare(OPDOCK_OPCODE_EQUAL, a, b); }
    friend Expr operator>(const Expr &a, const Expr &b) { return b < a; }
    friend Expr operator>=(const Expr &a, const Expr &b) { return b <= a; }
    friend Expr operator!=(const Expr &a, const Expr &b) { return ~(a == b); }
    friend Expr operator!(const Expr &a) { return ~a.cast(OPDOCK_BOOL); }

    // `condition ? a : b`. Both are computed.
    friend Expr where(const Expr &condition, const Expr &a, const Expr &b) {
        const Expr &typed = a.code_ ? a : b;
        return emit(typed.code(), OPDOCK_OPCODE_SELECT, typed.dtype_, {condition, typed.like(a), typed.like(b)});
    }

    // 64 random bits from three i64.
    friend Expr philox(const Expr &key, const Expr &low, const Expr &high) {
        return emit(key.code(), OPDOCK_OPCODE_PHILOX, OPDOCK_I64, {key, key.like(low), key.like(high)});
    }

private:
    friend class ProgramBuilder;
    using Code = std::vector<opdock_instruction>;

    // Appends `instruction`.
    Expr(Code &code, const opdock_instruction &instruction)
        : code_(&code), position_(static_cast<int32_t>(code.size())), dtype_(widened(instruction.dtype)) {
        code.push_back(instruction);
    }

    Code &code() const {
        if (!code_) throw Error(OPDOCK_INVALID_ARGUMENT, "a C++ number has no type here; use ProgramBuilder::constant");
        return *code_;
    }

    static Expr emit(Code &code, int32_t opcode, opdock_dtype dtype, std::initializer_list<Expr> operands,
                     int32_t slot = 0) {
        opdock_instruction instruction{opcode, dtype, {0, 0, 0}, slot, 0, 0};
        int32_t *next = instruction.operands;
        for (const Expr &operand : operands) {
            if (&operand.code() != &code) throw Error(OPDOCK_INVALID_ARGUMENT, "a value is from another builder");
            *next++ = operand.position_;
        }
        return Expr(code, instruction);
    }

    // This value, or the constant of `dtype` that stands for this C++ number.
    Expr in(Code &code, opdock_dtype dtype) const {
        if (code_) return *this;
        opdock_instruction constant{OPDOCK_OPCODE_CONSTANT, dtype, {0, 0, 0}, 0, 0, 0};
        if (dtype.code == OPDOCK_DTYPE_FLOAT) {
            constant.real = dtype.bits == 32 ? static_cast<float>(real_) : real_;
        } else if (is_integer_) {
            constant.integer = integer_;
        } else {
            throw Error(OPDOCK_INVALID_ARGUMENT, "the float " + std::to_string(real_) + " meets an integer or a bool");
        }
        return Expr(code, constant);
    }

    static Expr binary(int32_t opcode, const Expr &a, const Expr &b) {
        const Expr &typed = a.code_ ? a : b;
        return emit(typed.code(), opcode, typed.dtype_, {typed.like(a), typed.like(b)});
    }

    static Expr compare(int32_t opcode, const Expr &a, const Expr &b) {
        const Expr &typed = a.code_ ? a : b;
        return emit(typed.code(), opcode, OPDOCK_BOOL, {typed.like(a), typed.like(b)});
    }

    // Null for a C++ number, which the last three fields hold.
    Code *code_ = nullptr;
    int32_t position_ = 0;
    opdock_dtype dtype_{};
    int64_t integer_ = 0;
    double real_ = 0;
    bool is_integer_ = false;
};

// A `slot` is a place in one of the call's lists, counted from 0. A program leaves no gap in a list.
class ProgramBuilder {
public:
    ProgramBuilder() = default;
    ProgramBuilder(const ProgramBuilder &) = delete;
    ProgramBuilder &operator=(const ProgramBuilder &) = delete;

    // This element of an input, widened.
    Expr load(int32_t slot, opdock_dtype dtype) & { return Expr::emit(code_, OPDOCK_OPCODE_LOAD, dtype, {}, slot); }

    // One of the call's `reals` for a float, or else of its `integers`.
    Expr scalar(int32_t slot, opdock_dtype dtype) & {
        return Expr::emit(code_, OPDOCK_OPCODE_SCALAR, widened(dtype), {}, slot);
    }

    Expr counter(int32_t slot) & { return Expr::emit(code_, OPDOCK_OPCODE_COUNTER, OPDOCK_I64, {}, slot); }

    // `number` is part of the program. Use `scalar` for one that varies, or each value is compiled anew.
    Expr constant(opdock_dtype dtype, const Expr &number) & { return number.in(code_, widened(dtype)); }

    // Writes `value` to an output, cast to `dtype`.
    void store(int32_t slot, opdock_dtype dtype, const Expr &value) & {
        Expr::emit(code_, OPDOCK_OPCODE_STORE, dtype, {constant(dtype, value).cast(widened(dtype))}, slot);
    }

    // The instructions so far. `finish` takes at most `OPDOCK_MAX_INSTRUCTIONS`.
    size_t size() const { return code_.size(); }

    // Throws if an instruction's operands have the wrong types.
    Program finish() const { return Program(code_); }

private:
    Expr::Code code_;
};

}  // inline namespace
}  // namespace opdock

#endif
