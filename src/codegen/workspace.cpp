#include "codegen/workspace.hpp"

namespace postlude::codegen {
namespace {

constexpr int64_t kAlignment = 256;

struct Block {
  ir::BufferId buffer;
  int64_t bytes;
  int first_launch;
  int last_launch;
  int64_t offset = 0;
};

std::vector<Block> blocks_of(const Plan& plan, ir::BufferId first) {
  std::map<ir::BufferId, Block> found;
  for (int i = 0; i < length(plan.launches); ++i) {
    const auto use = [&](ir::BufferId id) {
      const ir::Buffer& buffer = plan.buffers[id];
      const int64_t bytes = round_up(ir::element_count(buffer.shape) * ir::bytes_of(buffer.dtype), kAlignment);
      if (id >= first) found.try_emplace(id, Block{id, bytes, i, i}).first->second.last_launch = i;
    };
    for (const auto& field : plan.launches[i].parameters.argument_fields()) use(field.buffer);
    for (const auto& field : plan.launches[i].parameters.tensor_map_fields()) use(field.descriptor.buffer);
  }
  std::vector<Block> blocks;
  blocks.reserve(found.size());
  for (const auto& entry : found) blocks.push_back(entry.second);
  return blocks;
}

}  // namespace

// The largest go first, each into the lowest gap that fits it.
void place_workspace(Plan& plan, ir::BufferId first) {
  std::vector<Block> blocks = blocks_of(plan, first);
  std::ranges::stable_sort(blocks, std::greater{}, &Block::bytes);
  std::vector<Block> placed;  // in order of offset
  for (Block& block : blocks) {
    for (const Block& other : placed) {
      if (other.last_launch < block.first_launch || block.last_launch < other.first_launch) continue;
      if (block.offset + block.bytes <= other.offset) break;
      block.offset = std::max(block.offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block.offset, {}, &Block::offset), block);
    plan.workspace_at[block.buffer] = block.offset;
    plan.workspace_bytes = std::max(plan.workspace_bytes, block.offset + block.bytes);
  }
}

}  // namespace postlude::codegen
