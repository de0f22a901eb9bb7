// One XLA custom call that makes a list of other custom calls. ../command_buffer.py writes the list.
//
// Operand 0 is the address table: the process's key, then the handlers and the bound arrays. The last attribute is
// the list, and the others belong to its calls, with a prefix on each name that keeps a call's attributes together.
#include <cstring>
#include <random>

#include "handler.h"

namespace hloserve {
namespace {

constexpr size_t kPrefixLength = 6;
enum Space : int64_t { kBound, kOperand, kResult };

// In the list, each call is followed by its operands and then its results, and each of those by its dimensions.
struct Call {
  int64_t handler, first_attribute, attributes, operands, results;
};
struct Buffer {
  int64_t space, index, offset, dtype, rank;
};

// Any module can name this custom call, but only the process itself knows the key, and so may hand it addresses.
uint64_t process_key() {
  static const uint64_t key = [] {
    std::random_device random;
    return uint64_t{random()} << 32 | random();
  }();
  return key;
}

void* data_of(void* buffer) { return static_cast<XLA_FFI_Buffer*>(buffer)->data; }

bool has_key(const XLA_FFI_CallFrame& frame) {
  if (!frame.args.size) return false;
  const ffi::AnyBuffer table(static_cast<XLA_FFI_Buffer*>(frame.args.args[0]));
  return table.size_bytes() >= sizeof(uint64_t) && *static_cast<const uint64_t*>(table.untyped_data()) == process_key();
}

template <typename Record>
Record take(int64_t*& next) {
  Record record;
  std::memcpy(&record, next, sizeof(Record));
  next += sizeof(Record) / sizeof(int64_t);
  return record;
}

XLA_FFI_Error* replay(const XLA_FFI_CallFrame& outer) {
  const auto* addresses = static_cast<const uint64_t*>(data_of(outer.args.args[0]));
  const auto& list = *static_cast<XLA_FFI_Array*>(outer.attrs.attrs[outer.attrs.size - 1]);
  const auto start_of = [&](const Buffer& buffer) {
    if (buffer.space == kBound) return reinterpret_cast<void*>(addresses[buffer.index]);
    return data_of((buffer.space == kOperand ? outer.args.args : outer.rets.rets)[buffer.index]);
  };

  std::vector<XLA_FFI_ByteSpan> names(outer.attrs.size - 1);
  std::vector<XLA_FFI_ByteSpan*> name_pointers(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    names[i] = {outer.attrs.names[i]->ptr + kPrefixLength, outer.attrs.names[i]->len - kPrefixLength};
    name_pointers[i] = &names[i];
  }

  std::vector<XLA_FFI_Buffer> buffers;
  std::vector<void*> buffer_pointers;
  std::vector<XLA_FFI_ArgType> operand_types;
  std::vector<XLA_FFI_RetType> result_types;
  for (int64_t *next = static_cast<int64_t*>(list.data), *end = next + list.size; next < end;) {
    const Call call = take<Call>(next);
    buffers.resize(call.operands + call.results);
    buffer_pointers.clear();
    for (XLA_FFI_Buffer& each : buffers) {
      const Buffer buffer = take<Buffer>(next);
      void* data = static_cast<char*>(start_of(buffer)) + buffer.offset;
      each = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, static_cast<XLA_FFI_DataType>(buffer.dtype), data, buffer.rank, next};
      buffer_pointers.push_back(&each);
      next += buffer.rank;
    }
    operand_types.resize(call.operands, XLA_FFI_ArgType_BUFFER);
    result_types.resize(call.results, XLA_FFI_RetType_BUFFER);

    XLA_FFI_CallFrame inner = outer;
    inner.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, call.operands, operand_types.data(), buffer_pointers.data()};
    inner.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, call.results, result_types.data(), buffer_pointers.data() + call.operands};
    inner.attrs.size = call.attributes;
    inner.attrs.types += call.first_attribute;
    inner.attrs.attrs += call.first_attribute;
    inner.attrs.names = name_pointers.data() + call.first_attribute;
    if (XLA_FFI_Error* error = reinterpret_cast<XLA_FFI_Handler*>(addresses[call.handler])(&inner)) return error;
  }
  return nullptr;
}

ffi::Error refuse(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error::InvalidArgument("hloserve_replay is only for the engine's own steps");
}

// It also answers XLA's questions about the handler's version.
XLA_FFI_DEFINE_HANDLER(kRefuse, refuse, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace

extern "C" __attribute__((visibility("default"))) uint64_t hloserve_process_key() { return process_key(); }

EXPORT_HANDLER(hloserve_replay);
XLA_FFI_Error* hloserve_replay(XLA_FFI_CallFrame* frame) {
  const bool is_question = frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata;
  return is_question || !has_key(*frame) ? kRefuse(frame) : replay(*frame);
}

}  // namespace hloserve
