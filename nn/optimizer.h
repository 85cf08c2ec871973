#pragma once

#include <optional>
#include <set>

#include "../autograd/function.h"
#include "../tensor/state_dict.h"
#include "schedule.h"

namespace flashgrad::nn {

/// Parameters that share an optimizer's options.
template <class Options>
struct ParameterGroup {
  Tensors parameters;
  Options options;
};

/// The base class of optimizers. A parameter that has no gradient is skipped. Inside a CapturedStep, the learning rate
/// and the step count keep changing, and the other options are frozen.
///
/// To write your own, name its moments, call `add_group` and override `update`. Its step is captured only if `update`
/// uses `lr_tensor` or `updates_tensor` and reads nothing on the host. Otherwise the step runs eagerly.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;

  void step();
  /// The same, but if the boolean scalar `skip` is true, parameters and moments stay as they are. A skipped step still
  /// counts for the schedule and for AdamW's bias correction, because `skip` is on the device and the host would have
  /// to wait to read it. On a GPU, optimizers other than AdamW and Muon copy their tensors first and restore them.
  void step_unless(const Tensor& skip);
  /// Resets the gradients to undefined, like PyTorch's `set_to_none`.
  void zero_grad();
  int64_t steps_taken() const;

  /// Each step multiplies every group's rate by the schedule's factor.
  void set_schedule(Schedule schedule);
  void set_lr(double lr, int group = 0);
  /// The rate of the next step, with the schedule applied.
  double lr(int group = 0) const;

  /// Step counts, moments by their parameter's position, and the rates that `set_lr` has changed. The moments share the
  /// optimizer's memory.
  StateDict state_dict() const;
  /// Copies the moments in. If the state is moved in, moments that nothing else holds are used without a copy.
  void load_state_dict(StateDict state);

 protected:
  /// A counter that each replay of a captured step advances. A read on the host is noted, since a replay would freeze
  /// it.
  class Count {
   public:
    int64_t& operator*() const;
    /// Call this when an update uses `other` in place of this count. Its graph is then replayed only while the two are
    /// equal.
    void must_equal(const Count& other) const;

   private:
    friend Optimizer;
    std::shared_ptr<int64_t> value_ = std::make_shared<int64_t>(0);
  };

  struct Slot {
    Tensor parameter;
    int group = 0;
    Tensors moments;  ///< zeros at first; empty until the parameter has had a gradient
    Count updates;    ///< how many it has had, including the one in progress
  };

  Optimizer(std::string name, std::vector<std::string> moment_names);
  void add_group(const Tensors& parameters, double lr);
  /// Returns a function that gives the group's current learning rate, also when a replay calls it.
  std::function<double()> live_lr(int group) const;
  /// For `update`: the slot's learning rate and update count, as float64 scalars on its device that each replay
  /// refreshes.
  Tensor lr_tensor(const Slot& slot) const;
  Tensor updates_tensor(const Slot& slot) const;
  /// Updates the parameters that have gradients, listed for each group.
  virtual void update(const std::vector<std::vector<const Slot*>>& groups) = 0;

 private:
  struct Clock;
  Clock& clock() const;
  void take_step(const Tensor& skip);
  /// Runs the `update` of a user's class, and keeps the step from being replayed if that would freeze a number.
  void update_watched(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip);
  /// Used when `skip` is on a GPU. By default it updates, and then restores the old values if `skip` is true.
  virtual void update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip);

  std::string name_;
  std::vector<std::string> moment_names_;
  std::vector<Slot> slots_;
  std::map<const void*, int> members_;  ///< each parameter, and its `times_replaced` when it joined
  std::shared_ptr<Clock> clock_;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  /// If positive, gradients are clipped inside the update, as by `clip_grad_norm` over all groups. This saves a pass
  /// over memory, and leaves `grad()` unchanged.
  double max_grad_norm = 0;
};

class AdamW : public Optimizer {
 public:
  using Group = ParameterGroup<AdamWOptions>;
  explicit AdamW(const Tensors& parameters, const AdamWOptions& options = {});
  explicit AdamW(const std::vector<Group>& groups);

 private:
  void update(const std::vector<std::vector<const Slot*>>& groups) override;
  void update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) override;
  std::vector<AdamWOptions> options_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  using Group = ParameterGroup<SGDOptions>;
  explicit SGD(const Tensors& parameters, const SGDOptions& options = {});
  explicit SGD(const std::vector<Group>& groups);

 private:
  void update(const std::vector<std::vector<const Slot*>>& groups) override;
  std::vector<SGDOptions> options_;
};

struct MuonOptions {
  double lr = 0.02;
  double momentum = 0.95;
  double weight_decay = 0;
  bool nesterov = true;
  int iterations = 5;  ///< of Newton-Schulz
  /// Treats each parameter as this many matrices stacked by rows: 3 for packed queries, keys and values.
  int64_t row_blocks = 1;
  /// The dtype of the iterations. By default bfloat16 on a GPU of compute capability 8.0 or more, and otherwise the
  /// parameter's.
  std::optional<DType> dtype;
};

/// Momentum whose update is made nearly orthogonal, then scaled by sqrt(max(1, rows / columns)). For the matrices of
/// hidden layers; give embeddings, output layers and vectors to AdamW.
class Muon : public Optimizer {
 public:
  using Group = ParameterGroup<MuonOptions>;
  explicit Muon(const Tensors& parameters, const MuonOptions& options = {});
  explicit Muon(const std::vector<Group>& groups);

 private:
  void update(const std::vector<std::vector<const Slot*>>& groups) override;
  void update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) override;
  std::vector<MuonOptions> options_;
};

/// Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm they had, as a float64 scalar
/// on their device.
Tensor clip_grad_norm(const Tensors& parameters, double max_norm);

}  // namespace flashgrad::nn
