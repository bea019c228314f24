// The native executor: a dispatcher kernel that replays launch plans, and knows no op.
//
// A call's arguments are reduced to a key. On a miss, Python plans from that key alone, so a plan
// cannot depend on anything that the cache does not see. On a hit no Python runs.
//
// Only the LibTorch stable ABI is linked. The planner and the CUDA driver arrive as function
// pointers from steadfuse/runtime/native.py.

#include <torch/csrc/stable/library.h>

#include <array>
#include <atomic>
#include <cstring>
#include <memory_resource>
#include <optional>
#include <string>

#include "plan.h"
#include "plan_cache.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "parameters are the low bytes of words");

namespace steadfuse {
namespace {

using torch::stable::detail::StableLibrary;
using torch::stable::detail::to;

// Filled in by Python before it returns the first plan. Every function returns 0 on success.
struct Driver {
  int (*launch_kernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                       void* stream, void** params, void** extra);
  int (*get_device)(int* device);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*error_string)(int error, const char** text);
  int (*current_stream)(int32_t device, void** stream);
};

// What Python answered. An exception cannot cross the callback, so it comes back as text.
struct Reply {
  bool ok = false;
  std::string bytes = "steadfuse: the planner was interrupted";
};

enum Request : int32_t { kPlan, kLaunch, kExplainAllocation };
using Callback = void (*)(Request, const int64_t* key, size_t key_size, const int64_t* slots,
                          Reply*);

// How one argument of the schema is read. The same bits as `Kind` in runtime/signature.py.
enum Kind : uint8_t { kTensor = 1, kFloat = 2, kOptional = 4, kKeyed = 8 };

struct Op {
  std::vector<uint8_t> kinds;
  Callback callback;
  const Driver* driver;
  PlanCache cache;

  std::string ask(Request request, const Words& key, const Words& slots) const {
    Reply reply;
    callback(request, key.data(), key.size(), slots.data(), &reply);
    if (!reply.ok) throw std::runtime_error(reply.bytes);
    return std::move(reply.bytes);
  }
};

struct DeleteTensor {
  void operator()(AtenTensorHandle tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using OwnedTensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

void check_torch(AOTITorchError error) {
  if (error) throw std::runtime_error("steadfuse: could not read a tensor's layout or address");
}

void check_driver(const Driver& driver, int error) {
  if (!error) return;
  const char* text = nullptr;
  driver.error_string(error, &text);
  throw std::runtime_error(std::string("CUDA error: ") + (text ? text : "unknown"));
}

int64_t address(AtenTensorHandle tensor) {
  void* data = nullptr;
  check_torch(aoti_torch_get_data_ptr(tensor, &data));
  return reinterpret_cast<int64_t>(data);
}

// Makes the plan's device current. A new thread has no context at all until then.
class DeviceGuard {
 public:
  DeviceGuard(const Driver& driver, const Plan& plan) : driver_(driver) {
    int current = 0;
    pushed_ = driver.get_device(&current) != 0 || current != plan.device_index;
    if (pushed_) check_driver(driver, driver.push_context(plan.context));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    void* popped = nullptr;
    if (pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_;
};

// One call of an op. Owns every tensor on the stack, as a stable-ABI kernel must.
class Call {
 public:
  Call(Op& op, const StableIValue* stack) : op_(op) {
    key_.reserve(64);
    slots_.reserve(32);
    tensors_.reserve(32);
    for (size_t i = 0; i < op.kinds.size(); ++i) {
      const uint8_t kind = op.kinds[i];
      std::optional<StableIValue> value = stack[i];
      if (kind & kOptional) value = to<std::optional<StableIValue>>(stack[i]);
      tensors_.emplace_back(value && (kind & kTensor) ? to<AtenTensorHandle>(*value) : nullptr);
      slots_.push_back(value.value_or(0));
      key_.push_back(value.has_value());
    }
  }

  void run(StableIValue* stack, size_t num_outputs) {
    read_arguments();
    const PlanCache::PlanPtr plan = find_plan();
    for (const Buffer& buffer : plan->buffers) allocate(*plan, buffer);
    if (plan->delegated) {
      op_.ask(kLaunch, key_, slots_);
    } else if (!plan->launches.empty()) {
      launch(*plan);
    }
    for (size_t i = 0; i < num_outputs; ++i) {
      stack[i] = torch::stable::detail::from(tensors_.at(op_.kinds.size() + i).release());
    }
  }

 private:
  // The key starts with one word for each argument: whether it is present. The rest follows here.
  void read_arguments() {
    for (size_t i = 0; i < op_.kinds.size(); ++i) {
      const uint8_t kind = op_.kinds[i];
      if (!key_[i]) continue;
      if (kind & kTensor) {
        read_tensor(i);
      } else if (kind & kKeyed) {
        key_.push_back(slots_[i]);
      } else if (kind & kFloat) {
        slots_[i] = torch::stable::detail::from(static_cast<float>(to<double>(slots_[i])));
      }
    }
  }

  void read_tensor(size_t slot) {
    AtenTensorHandle tensor = tensors_[slot].get();
    bool defined = false;
    check_torch(aoti_torch_is_defined(tensor, &defined));
    if (!defined) {  // None, passed for a tensor that is not optional.
      key_[slot] = 0;
      return;
    }
    int32_t dtype, device_type, device_index;
    int64_t ndim, *sizes, *strides;
    check_torch(aoti_torch_get_dtype(tensor, &dtype));
    check_torch(aoti_torch_get_device_type(tensor, &device_type));
    check_torch(aoti_torch_get_device_index(tensor, &device_index));
    check_torch(aoti_torch_get_dim(tensor, &ndim));
    check_torch(aoti_torch_get_sizes(tensor, &sizes));
    check_torch(aoti_torch_get_strides(tensor, &strides));
    slots_[slot] = address(tensor);
    key_.insert(key_.end(), {dtype, device_type, device_index, slots_[slot] % 16 == 0, ndim});
    key_.insert(key_.end(), sizes, sizes + ndim);
    key_.insert(key_.end(), strides, strides + ndim);
  }

  PlanCache::PlanPtr find_plan() {
    if (auto plan = op_.cache.find(key_)) return plan;
    // No lock is held here: the planner takes the GIL, and may compile for seconds.
    const std::string bytes = op_.ask(kPlan, key_, slots_);
    Words words(bytes.size() / sizeof(int64_t));
    std::memcpy(words.data(), bytes.data(), words.size() * sizeof(int64_t));
    auto plan = std::make_shared<const Plan>(WordReader(words));
    op_.cache.insert(key_, plan);
    return plan;
  }

  void allocate(const Plan& plan, const Buffer& buffer) {
    AtenTensorHandle tensor = nullptr;
    if (aoti_torch_empty_strided(buffer.sizes.size(), buffer.sizes.data(), buffer.strides.data(),
                                 buffer.dtype, plan.device_type, plan.device_index, &tensor)) {
      // The shim swallows the exception. Python repeats the allocation to get the real one.
      tensors_.clear();
      op_.ask(kExplainAllocation, key_, slots_);
      throw std::runtime_error("steadfuse: out of memory. An allocation failed, then succeeded.");
    }
    tensors_.emplace_back(tensor);
    slots_.push_back(address(tensor));
  }

  void launch(const Plan& plan) {
    const Driver& driver = *op_.driver;
    DeviceGuard guard(driver, plan);
    void* stream = nullptr;
    if (driver.current_stream(plan.device_index, &stream)) {
      throw std::runtime_error("steadfuse: could not get the current CUDA stream");
    }
    std::pmr::vector<const int64_t*> params(&arena_);
    for (const Launch& step : plan.launches) {
      params.resize(step.params.size());
      for (size_t i = 0; i < params.size(); ++i) params[i] = &step.params[i];
      for (int64_t i : step.patches) params.at(i) = &slots_.at(step.params.at(i));
      auto pointers = reinterpret_cast<void**>(const_cast<int64_t**>(params.data()));
      check_driver(driver, driver.launch_kernel(step.function, step.grid[0], step.grid[1],
                                                step.grid[2], step.threads, 1, 1, step.shared_bytes,
                                                stream, pointers, nullptr));
    }
  }

  Op& op_;
  // A usual call's vectors fit in `storage_`, and so never reach the heap.
  std::array<std::byte, 4096> storage_;
  std::pmr::monotonic_buffer_resource arena_{storage_.data(), storage_.size()};
  Words key_{&arena_};
  Words slots_{&arena_};  // Addresses and scalars, as a kernel takes them.
  std::pmr::vector<OwnedTensor> tensors_{&arena_};
};

// A stable-ABI kernel is a bare function pointer, so each op gets a function of its own.
// Ops are never freed: the dispatcher may call them until the process ends.
constexpr size_t kMaxOps = 1024;
std::array<Op*, kMaxOps> ops;
std::atomic<size_t> num_ops{0};

[[gnu::noinline]] void execute(Op& op, StableIValue* stack, size_t num_outputs) {
  Call(op, stack).run(stack, num_outputs);
}

template <size_t Index>
void trampoline(StableIValue* stack, uint64_t /*num_args*/, uint64_t num_outputs) {
  execute(*ops[Index], stack, num_outputs);
}

template <size_t... Index>
constexpr auto make_trampolines(std::index_sequence<Index...>) {
  return std::array<void (*)(StableIValue*, uint64_t, uint64_t), kMaxOps>{&trampoline<Index>...};
}

constexpr auto kTrampolines = make_trampolines(std::make_index_sequence<kMaxOps>());

}  // namespace

#define STEADFUSE_EXPORT extern "C" __attribute__((visibility("default")))

// Makes the executor the kernel of the op `ns::name` for one dispatch key. Returns whether it did.
STEADFUSE_EXPORT bool steadfuse_register(const char* ns, const char* name, const char* dispatch_key,
                                         const uint8_t* kinds, size_t num_args, size_t capacity,
                                         Callback callback, const Driver* driver) {
  try {
    const size_t index = num_ops++;
    ops.at(index) = new Op{{kinds, kinds + num_args}, callback, driver, PlanCache(capacity)};
    auto* library =
        new StableLibrary(StableLibrary::Kind::IMPL, ns, dispatch_key, __FILE__, __LINE__);
    library->impl(name, kTrampolines[index]);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Called by the callback, with a plan's words or an error's text.
STEADFUSE_EXPORT void steadfuse_reply(Reply* reply, bool ok, const char* bytes, size_t size) {
  reply->ok = ok;
  reply->bytes.assign(bytes, size);
}

}  // namespace steadfuse
