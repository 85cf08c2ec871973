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

/// What the optimizers share. A parameter that has no gradient is left alone. The learning rate and the step count
/// stay live inside a CapturedStep; other options are frozen there. A step with an optimizer of your own is recorded if
/// its `update` takes those two as tensors, and otherwise runs as plain calls.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;

  void step();
  /// The same, but if the boolean scalar `skip` is true, parameters and moments stay as they are. The step counts all
  /// the same, so that the host need not wait to learn which it was.
  void step_unless(const Tensor& skip);
  /// Drops the gradients.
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
  /// Moments are copied. Move a state in, and those that nothing else holds are adopted instead.
  void load_state_dict(StateDict state);

 protected:
  /// A number that captured steps go on advancing. It notices when the host reads it.
  class Count {
   public:
    int64_t& operator*() const;
    /// For an update that uses `other` in its place: a recording of it serves only while the two agree.
    void must_equal(const Count& other) const;

   private:
    friend Optimizer;
    std::shared_ptr<int64_t> value_ = std::make_shared<int64_t>(0);
  };

  struct Slot {
    Tensor parameter;
    int group = 0;
    Tensors moments;  ///< zeros at first; empty until the parameter has had a gradient
    Count updates;    ///< with the present one
  };

  Optimizer(std::string name, std::vector<std::string> moment_names);
  void add_group(const Tensors& parameters, double lr);
  /// Gives the group's rate for the step in progress, whenever it is called: now or in a replay.
  std::function<double()> live_lr(int group) const;
  /// For `update`: the slot's rate and its count of updates, as float64 scalars on its device that each replay renews.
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
  /// For a flag on a GPU. By default it updates, and then puts the old values back.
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
  /// If positive, the update sees the gradients as `clip_grad_norm` over all groups would leave them. This saves a
  /// pass, and leaves `grad()` unchanged.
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
  /// For the iterations. By default bfloat16 on a GPU that multiplies it fast, and otherwise the parameter's.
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
