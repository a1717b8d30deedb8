// Works a trace's formulas out on another tracer's symbols, such as PyTorch's SymInts.

#include "binding.hpp"
#include "runtime/plans.hpp"
#include "support/invariant.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::binding {
namespace {

using namespace sizes;

// Taking the truth of a comparison is what leaves the other tracer its own guard.
class ForeignSizes {
 public:
  ForeignSizes(std::vector<nb::object> numbers, nb::callable least, nb::callable greatest)
      : numbers_(std::move(numbers)), least_(std::move(least)), greatest_(std::move(greatest)) {}

  nb::object of(const Size& size) const {
    nb::object total = nb::int_(0);
    for (const Term& term : Polynomial::terms_of(size)) {
      nb::object product = nb::int_(term.coefficient);
      for (const auto& factor : term.factors) product = product * of(*factor);
      total = total + product;
    }
    return total;
  }

  std::vector<nb::object> shape(const ir::Node& node) const {
    std::vector<nb::object> extents(node.shape.size());
    std::ranges::transform(node.shape, extents.begin(), [&](const Size& size) { return of(size); });
    return extents;
  }

  // The other tracer may lay its tensors out as it likes, so strides are left free.
  void require_trace(const runtime::Plans& plans) const {
    const runtime::Traced& traced = plans.traced();
    for (const int at : runtime::all_extents(traced.request.signature.buffers)) {
      if (at >= length(numbers_)) break;
      const Size& extent = traced.pattern.at(at).value();
      if (!identical(extent, symbol(at, extent.example()))) require(numbers_[at].equal(of(extent)));
    }
    require(traced.guards);
  }

  ir::Graph simplified(const runtime::Plans& plans, const Shape& examples) const {
    const ir::Graph traced = plans.request_at(examples).graph;
    const GuardScope scope;
    ir::Graph graph = transforms::for_deriving(traced);
    require(scope.guards());
    return graph;
  }

 private:
  nb::object of(const Atom& atom) const {
    switch (atom.kind) {
      case Atom::Kind::Symbol: return numbers_.at(atom.index);
      case Atom::Kind::Quotient: return of(atom.operands[0]).floor_div(of(atom.operands[1]));
      case Atom::Kind::Least: return least_(of(atom.operands[0]), of(atom.operands[1]));
      case Atom::Kind::Greatest: return greatest_(of(atom.operands[0]), of(atom.operands[1]));
      default: throw InternalError("only a plan has powers of two and choices");
    }
  }

  static void require(bool holds) { expect(holds, "a trace's guards hold for the call that it was found for"); }

  void require(const Guards& guards) const {
    const nb::int_ zero(0);
    for (const Guard& guard : guards) {
      const nb::object value = of(guard.size);
      require(guard.relation == Guard::Relation::NotNegative
                  ? value >= zero
                  : value.equal(zero) == (guard.relation == Guard::Relation::Zero));
    }
  }

  std::vector<nb::object> numbers_;
  nb::callable least_;
  nb::callable greatest_;
};

}  // namespace

void bind_foreign_sizes(nb::module_& module) {
  nb::class_<ForeignSizes>(module, "ForeignSizes")
      .def(nb::init<std::vector<nb::object>, nb::callable, nb::callable>())
      .def("require", &ForeignSizes::require_trace)
      .def("simplified", &ForeignSizes::simplified)
      .def("shape", &ForeignSizes::shape)
      .def("start", [](const ForeignSizes& self, const ir::Node& slice) { return self.of(slice.start); })
      .def("size", [](const ForeignSizes& self, const ir::Node& size) { return self.of(size.size); });
}

}  // namespace postlude::binding
