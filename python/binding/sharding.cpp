#include "binding.hpp"
#include "transforms/sharding/distribute.hpp"

namespace postlude::binding {
namespace {

using namespace transforms;

std::variant<RankProgram, NotLocal> try_to_distribute(const ir::Graph& segment, const std::vector<Axis>& axes,
                                                      const std::vector<int>& coordinates,
                                                      const std::vector<bool>& wanted) try {
  return distribute(segment, axes, coordinates, wanted);
} catch (const NotLocal& obstacle) {
  return obstacle;
}

}  // namespace

void bind_sharding(nb::module_& module) {
  nb::class_<NotLocal>(module, "NotLocal")
      .def(nb::init<int, std::string>())
      .def_ro("axis", &NotLocal::axis)
      .def_ro("reason", &NotLocal::reason);
  nb::class_<Cut>(module, "Cut")
      .def_ro("dim", &Cut::dim)
      .def_ro("runs", &Cut::runs)
      .def_prop_ro("is_along_k", [](const Cut& cut) { return cut.dim == Cut::kAlongK; });
  nb::class_<Window>(module, "Window").def_ro("start", &Window::start).def_ro("count", &Window::count);
  nb::class_<Axis>(module, "Axis")
      .def(nb::init<Cut, Sizes>())
      .def_ro("cut", &Axis::cut)
      .def_ro("bounds", &Axis::bounds)
      .def("window", &Axis::window)
      .def("divides", &Axis::divides);
  nb::class_<Segments>(module, "Segments")
      .def(nb::init<const ir::Graph&>())
      .def_ro("graph", &Segments::graph)
      .def_ro("parts", &Segments::parts);
  nb::class_<Candidate>(module, "Candidate").def_ro("origin", &Candidate::origin).def_ro("cut", &Candidate::cut);
  nb::class_<Exchange>(module, "Exchange")
      .def_ro("result", &Exchange::result)
      .def_ro("partial", &Exchange::partial)
      .def_ro("axes", &Exchange::axes)
      .def_ro("is_sum", &Exchange::is_sum);
  nb::class_<RankProgram::Piece>(module, "Piece")
      .def_ro("placeholder", &RankProgram::Piece::placeholder)
      .def_ro("input", &RankProgram::Piece::input)
      .def_ro("cuts", &RankProgram::Piece::cuts);
  nb::class_<RankProgram::Round>(module, "RankRound")
      .def_ro("exchanges", &RankProgram::Round::exchanges)
      .def_ro("kernels", &RankProgram::Round::kernels);
  nb::class_<RankProgram>(module, "RankProgram")
      .def_ro("pieces", &RankProgram::pieces)
      .def_ro("rounds", &RankProgram::rounds)
      .def_ro("results", &RankProgram::results)
      .def_ro("cuts", &RankProgram::cuts);
  module.def("candidates_of", &candidates_of).def("distribute", &try_to_distribute);
}

}  // namespace postlude::binding
