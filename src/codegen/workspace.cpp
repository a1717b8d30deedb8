#include "codegen/workspace.hpp"

namespace postlude::codegen {
namespace {

constexpr int64_t kAlignment = 256;

struct Block {
  ir::BufferId buffer;
  Size bytes;
  int first_launch;
  int last_launch;
  Size offset = 0;
};

std::vector<Block> blocks_of(const Plan& plan, ir::BufferId first) {
  std::map<ir::BufferId, Block> found;
  for (int i = 0; i < length(plan.launches); ++i) {
    const auto use = [&](ir::BufferId id) {
      const ir::Buffer& buffer = plan.buffers[id];
      const Size bytes = round_up(ir::element_count(buffer.shape) * ir::bytes_of(buffer.dtype), kAlignment);
      if (id >= first) found.try_emplace(id, Block{id, bytes, i, i}).first->second.last_launch = i;
    };
    for (const auto& field : plan.launches[i].parameters.argument_fields()) use(field.buffer);
    for (const auto& field : plan.launches[i].parameters.tensor_map_fields()) use(field.buffer);
  }
  std::vector<Block> blocks;
  blocks.reserve(found.size());
  for (const auto& entry : found) blocks.push_back(entry.second);
  return blocks;
}

}  // namespace

// The largest go first, each into the lowest gap that fits it. That is done for the examples, and settles only which
// blocks lie below which. Each then starts where those below it end, which needs no guard.
void place_workspace(Plan& plan, ir::BufferId first) {
  std::vector<Block> blocks = blocks_of(plan, first);
  const auto coexist = [](const Block& x, const Block& y) {
    return x.last_launch >= y.first_launch && y.last_launch >= x.first_launch;
  };
  const auto start = [](const Block& block) { return block.offset.example(); };
  std::ranges::stable_sort(blocks, std::greater{}, [](const Block& block) { return block.bytes.example(); });
  std::vector<Block> placed;  // in order of offset
  for (Block& block : blocks) {
    for (const Block& other : placed) {
      if (!coexist(block, other)) continue;
      if (start(block) + block.bytes.example() <= start(other)) break;
      block.offset = std::max(start(block), start(other) + other.bytes.example());
    }
    placed.insert(std::ranges::upper_bound(placed, start(block), {}, start), block);
  }
  for (auto block = placed.begin(); block != placed.end(); ++block) {
    block->offset = 0;
    for (auto below = std::make_reverse_iterator(block); below != placed.rend(); ++below) {
      if (coexist(*block, *below)) block->offset = max(block->offset, below->offset + below->bytes);
    }
    plan.workspace_at[block->buffer] = block->offset;
    plan.workspace_bytes = max(plan.workspace_bytes, block->offset + block->bytes);
  }
}

}  // namespace postlude::codegen
