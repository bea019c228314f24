// A plan as the launcher holds it. steadfuse/runtime/wire.py writes the words that are read here.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <stdexcept>
#include <vector>

namespace steadfuse {

// A copy always lives on the heap, wherever the original does.
using Words = std::pmr::vector<int64_t>;

// Reads words in order, and throws rather than pass their end.
class WordReader {
 public:
  explicit WordReader(const Words& words) : words_(words) {}

  int64_t next() { return words_.at(position_++); }

  // A count, then that many words.
  Words list() {
    Words items(next());
    for (int64_t& item : items) item = next();
    return items;
  }

  // A count, then that many objects.
  template <typename T>
  std::vector<T> objects() {
    std::vector<T> items;
    for (int64_t left = next(); left > 0; --left) items.emplace_back(*this);
    return items;
  }

 private:
  const Words& words_;
  size_t position_ = 0;
};

// In the structs below, members are initialised, and so read, in the order of their declaration.

// An output, or scratch memory that lives for one call.
struct Buffer {
  explicit Buffer(WordReader& in) : dtype(in.next()), sizes(in.list()), strides(in.list()) {}

  int32_t dtype;
  Words sizes;
  Words strides;
};

struct Launch {
  explicit Launch(WordReader& in)
      : function(reinterpret_cast<void*>(in.next())),
        grid{in.next(), in.next(), in.next()},
        threads(in.next()),
        shared_bytes(in.next()),
        params(in.list()),
        patches(in.list()) {}

  void* function;
  int64_t grid[3];
  int64_t threads;
  int64_t shared_bytes;
  // One word for each kernel parameter. The driver reads as many low bytes as the parameter has.
  Words params;
  // The parameters that change from call to call. Their word in `params` names a slot.
  Words patches;
};

// A call's slots are its arguments, then the buffers: the outputs first.
struct Plan {
  explicit Plan(WordReader in)
      : device_type(in.next()),
        device_index(in.next()),
        context(reinterpret_cast<void*>(in.next())),
        delegated(in.next()),
        buffers(in.objects<Buffer>()),
        launches(in.objects<Launch>()) {}

  int32_t device_type;
  int32_t device_index;
  void* context;
  // The driver did not confirm a kernel's parameters, so Triton's own launcher runs the plan.
  bool delegated;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
};

}  // namespace steadfuse
