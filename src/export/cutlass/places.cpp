#include "export/cutlass/places.hpp"

namespace postlude::exporting::cutlass {

using namespace ir;

std::string_view element_name(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return "uint8_t";
    case DType::Int8: return "int8_t";
    case DType::Int32: return "int32_t";
    case DType::Float8E4M3: return "cutlass::float_e4m3_t";
    case DType::Float8E5M2: return "cutlass::float_e5m2_t";
    case DType::Float16: return "cutlass::half_t";
    case DType::BFloat16: return "cutlass::bfloat16_t";
    case DType::Float32: return "float";
    default: throw refusal(text_of("it has a tensor of ", name_of(dtype), ", and a tree computes in float32"));
  }
}

Places::Places(const lowering::Lowering& lowering, const native::Interface& interface)
    : lowering_(lowering), interface_(interface) {
  for (const auto& [node, totals] : lowering.partials) {
    totals_at_[totals.front()] = workspace_bytes_ / bytes_of(DType::Float32);
    workspace_bytes_ += element_count(buffer(totals.front()).shape) * bytes_of(DType::Float32);
  }
}

std::string Places::member(BufferId id) const {
  const std::string& identifier = interface_.parameters.at(id).identifier;
  if (identifier.empty()) throw refusal("it makes an array of its own, which should be passed as an argument");
  return "call." + identifier;
}

std::string Places::pointer(BufferId id, const Size& offset, std::string_view element) const {
  const auto total = totals_at_.find(id);
  if (total == totals_at_.end()) return fill_in("at<$>($, $)", element, member(id), number(offset));
  return fill_in("at<$>(call.workspace, $)", element, number(total->second + offset));
}

std::string Places::matrix(BufferId id, const Affine& address, const Size& line_stride) const {
  return fill_in("{$, $, $}", pointer(id, address.constant), number(line_stride),
                 number(address[lowering::kFirstBatch]));
}

void Places::require_aligned_lines(BufferId id, const Affine& address, const Size& step, const Size& extent,
                                   const Size& line_stride, std::string_view along) const {
  const Buffer& tensor = buffer(id);
  if (step != 1) throw refusal(text_of(tensor.name, " is not dense along ", along));
  const int unit = kFullAlignment / bytes_of(tensor.dtype);
  if (extent % unit != 0) {
    throw refusal(
        text_of(tensor.name, " has ", extent, " elements along ", along, ", which is not a multiple of ", unit));
  }
  const Size batch_stride = address[lowering::kFirstBatch];
  if (line_stride < 0 || batch_stride < 0) throw refusal(tensor.name + " is walked backwards");
  if (tensor.alignment < kFullAlignment || address.constant % unit != 0 || line_stride % unit != 0 ||
      batch_stride % unit != 0)
    throw refusal(text_of("the lines of ", tensor.name, " do not all start on multiples of 16 bytes"));
}

}  // namespace postlude::exporting::cutlass
