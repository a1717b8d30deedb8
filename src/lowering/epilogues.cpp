#include "lowering/epilogues.hpp"

#include "lowering/axes.hpp"
#include "lowering/form_product_stage.hpp"
#include "lowering/program_algebra.hpp"
#include "lowering/scalarise.hpp"
#include "lowering/unify_digits.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Whether two stages should be tried as one: their columns interleave or coincide, or they are twins on different
// matrices of b. Others that lie side by side are segments, and stay apart.
bool belong_together(const ProductStage& x, const ProductStage& y) {
  const bool same_matrix = !(x.panels & y.panels).empty();
  return same_matrix ? x.first_column <= y.last_column && y.first_column <= x.last_column
                     : x.program.extents == y.program.extents;
}

// Replaces the stores of a reduction's terms by stores of what each tile knows about them.
void fold_terms(Program& program, const Node& node, const std::vector<BufferId>& partials) {
  std::map<Affine, std::vector<Term>> terms;
  Store partial;
  for (const Store& store : program.stores) {
    if (store.buffer == partials.front()) {
      terms[store.address].push_back({store.value, -1, -1});
      partial = store;
    } else if (store.buffer == partials.back()) {
      std::ranges::find(terms.at(store.address), -1, &Term::companion)->companion = store.value;
    } else if (node.reduction == Reduction::ShiftedCrossMoment && store.buffer == partials[kOtherPeak]) {
      std::ranges::find(terms.at(store.address), -1, &Term::other)->other = store.value;
    }
  }
  std::erase_if(program.stores, [&](const Store& store) { return contains(partials, store.buffer); });
  const Axes in_tile = partial.unfinished & kTileAxes;
  partial.over = partial.over - in_tile;
  for (const auto& [address, together] : terms) {
    ProgramAlgebra algebra(program, in_tile, false);
    const Summary summary = Combiner(algebra, compute_dtype(node.dtype)).summarise(node.reduction, together);
    for (int i = 0; i < length(summary); ++i) {
      program.stores.push_back({partials[i], address, summary[i], partial.over, std::nullopt, partial.unfinished});
    }
  }
}

// Reductions of the same terms may summarise them alike in part, as a maximum and a shifted sum do. One copy serves.
void share_partials(Program& program, std::map<NodeId, std::vector<BufferId>>& partials) {
  using Contents = std::vector<std::tuple<Affine, ValueId, Axes>>;
  std::map<Contents, BufferId> holders;
  for (auto& [node, buffers] : partials) {
    for (BufferId& buffer : buffers) {
      Contents contents;
      for (const Store& store : program.stores) {
        if (store.buffer == buffer) contents.emplace_back(store.address, store.value, store.unfinished);
      }
      if (contents.empty()) continue;
      const auto [holder, fresh] = holders.try_emplace(contents, buffer);
      if (!fresh) std::erase_if(program.stores, [&](const Store& store) { return store.buffer == buffer; });
      buffer = holder->second;
    }
  }
}

}  // namespace

void Epilogues::place(std::vector<Epilogue>& epilogues, const Program& piece, const Size& span) const {
  const ProductStage alone = form_product_stage(lowering_, {piece}, limits_, kAnySpan);
  for (Epilogue& epilogue : epilogues) {
    if (!belong_together(epilogue.stage, alone)) continue;
    std::vector<Program> pieces = epilogue.pieces;
    pieces.push_back(piece);
    try {
      const Size allowed = std::max(span, held_span(epilogue.stage, limits_.column_unit));
      epilogue = {pieces, form_product_stage(lowering_, pieces, limits_, allowed)};
      return;
    } catch (const Unfusable&) {
      continue;  // the piece gets a product of its own, which costs less than storing the accumulator
    }
  }
  epilogues.push_back({{piece}, form_product_stage(lowering_, {piece}, limits_, span)});
}

void Epilogues::add(const std::vector<Program>& pieces, const Size& span) {
  std::vector<Epilogue> epilogues = epilogues_;
  std::vector<LoopStage> without_product;
  for (const Program& piece : pieces) {
    if (!accumulator_reads(piece).empty()) {
      place(epilogues, piece, span);
    } else if (lowering_.is_output(piece.stores[0].buffer) && reduced_axes(piece).empty()) {
      without_product.push_back(as_loop_stage(piece));
    } else {
      throw Unfusable{"a reduction runs over a concatenation of the accumulator with something else"};
    }
  }
  epilogues_ = std::move(epilogues);
  lowering_.after.insert(lowering_.after.end(), without_product.begin(), without_product.end());
}

bool Epilogues::add_beside(const Output& output) try {
  if (epilogues_.empty()) return false;
  const std::vector<Epilogue> before = epilogues_;
  add({scalarise_beside(lowering_, output)}, limits_.cheapest_span);
  if (epilogues_.size() == before.size()) return beside_.insert(output.buffer).second;
  epilogues_ = before;
  return false;
} catch (const Unfusable&) {
  return false;
}

void Epilogues::finish() {
  for (Epilogue& epilogue : epilogues_) {
    Program& program = epilogue.stage.program;
    for (const auto& [node, partials] : lowering_.partials) fold_terms(program, lowering_.graph[node], partials);
    share_partials(program, lowering_.partials);
    for (Store& store : program.stores) {
      if (beside_.contains(store.buffer)) store.when.reset();
    }
    program = program.transformed(program.extents, {});
    lowering_.products.push_back(std::move(epilogue.stage));
  }
}

}  // namespace postlude::lowering
