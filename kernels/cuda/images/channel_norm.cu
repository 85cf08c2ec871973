// Batch and group normalisation. Each normalises sets of planes: a channel of every sample, or a group of one sample's
// channels. Sets are cut into pieces, so that few of them still fill the GPU. One launch sums each piece. In a second,
// each piece's thread group adds up its set's sums, in a fixed order, and writes the result.
#include "../grid.h"

namespace flashgrad::detail::cuda {
namespace {

using PieceThreads = ThreadGroup<block_threads>;

/// Loads that a thread starts before it uses the first.
constexpr int packs_in_flight = 4;

/// Sets of equally spaced planes, in packs of N elements.
template <int N>
struct PlaneSets {
  int64_t count, planes, set_stride, plane_stride;
  Divisor plane_packs;
  PieceThreads thread_group;
  Divisor pieces;
  int64_t piece_packs;

  PlaneSets(int64_t sets, int64_t planes_in_set, int64_t positions, bool spans_batch)
      : count(sets),
        planes(planes_in_set),
        set_stride(spans_batch ? positions : planes * positions),
        plane_stride(spans_batch ? sets * positions : positions),
        plane_packs(positions / N) {
    const int64_t threads = ceil_div<int64_t>(packs(), packs_in_flight);
    thread_group = {threads >= block_threads / 2 ? block_threads : threads_for(threads, warp_size)};
    const int64_t wanted = blocks_up_to(count * (threads / block_threads), 8) / count;
    piece_packs = ceil_div(packs(), std::max<int64_t>(wanted, 1));
    pieces = Divisor(ceil_div(packs(), piece_packs));
  }

  FG_PORTABLE int64_t packs() const { return planes * plane_packs.value(); }
  FG_PORTABLE int64_t thread_groups() const { return count * pieces.value(); }
  FG_DEVICE int64_t size() const { return packs() * N; }
  FG_DEVICE int64_t size_of(int64_t piece) const {
    return N * (piece + 1 < pieces.value() ? piece_packs : packs() - piece * piece_packs);
  }

  // The calling thread's share. A thread group past the last one visits nothing, but still takes part in its sums.
  FG_DEVICE bool has_work() const { return thread_group.in_grid() < thread_groups(); }
  FG_DEVICE int64_t set() const { return has_work() ? thread_group.in_grid() / pieces : 0; }
  FG_DEVICE int64_t piece() const { return thread_group.in_grid() % pieces; }
  FG_DEVICE bool leads_piece() const { return has_work() && thread_group.thread_rank() == 0; }

  /// Calls `visit(plane in the set, offset, x, dout)` for each of the thread's packs. Without `dout`, those are zeros.
  template <class T, class Visit>
  FG_DEVICE void each(const T* x, const T* dout, Visit visit) const {
    const int64_t begin = piece() * piece_packs, end = has_work() ? begin + size_of(piece()) / N : 0;
    const int64_t origin = set() * set_stride;
    const auto offset_of = [&](int64_t pack) {
      return origin + pack / plane_packs * plane_stride + pack % plane_packs * N;
    };
    for (int64_t first = begin + thread_group.thread_rank(); first < end;
         first += int64_t{packs_in_flight} * thread_group.size) {
      const auto pack_at = [&](int64_t i) { return first + i * thread_group.size; };
      const auto fetch_all = [&](const T* from) {
        return make_pack<packs_in_flight>([&](int i) {
          return from != nullptr && pack_at(i) < end ? fetch<N>(from + offset_of(pack_at(i))) : Stored<T, N>{};
        });
      };
      const auto xs = fetch_all(x), douts = fetch_all(dout);
      FG_UNROLL
      for (int i = 0; i < packs_in_flight; ++i) {
        if (pack_at(i) < end) visit(pack_at(i) / plane_packs, offset_of(pack_at(i)), xs[i].values(), douts[i].values());
      }
    }
  }
};

/// What the kernels of both directions read.
template <class T, int N>
struct ChannelNorm : KernelOf<block_threads> {
  using W = Wide<T>;
  using Pair = Pack<W, 2>;
  static constexpr const T* no_dout = nullptr;
  T* out;
  const T *x, *dout;
  const W *weight, *bias;
  W *dweight, *dbias;
  Pair* statistics;
  Pair* partials;  ///< one for each thread group of the first launch
  W eps;
  PlaneSets<N> sets;
  Divisor sets_per_sample;
  int64_t channels_per_set;  ///< 1 for a batch norm, whose planes all have one channel

  FG_DEVICE W of_channel(const W* values, int64_t channel, W neutral) const {
    return values != nullptr ? values[channel] : neutral;
  }
  FG_DEVICE int64_t first_channel() const { return sets.set() % sets_per_sample * channels_per_set; }
  FG_DEVICE int64_t channel_step() const { return channels_per_set > 1 ? 1 : 0; }
  /// Subtracting one of the set's own values first avoids cancellation in the variance when the mean is large.
  FG_DEVICE W reference() const { return convert<W>(x[sets.set() * sets.set_stride]); }
  FG_DEVICE W inverse_deviation(W variance) const { return 1 / math::sqrt(variance + eps); }
};

/// A piece's mean, less the reference, and its sum of squares around that mean. Each thread finds its own in one pass,
/// from its first value, and they are merged as Chan, Golub and LeVeque do.
template <class T, int N>
struct PieceMoments : ChannelNorm<T, N> {
  using W = Wide<T>;

  FG_DEVICE void operator()() const {
    const PlaneSets<N>& sets = this->sets;
    int64_t count = 0;
    W start = 0, sum = 0, squares = 0;
    sets.each(this->x, this->no_dout, [&](int64_t, int64_t, const Pack<W, N>& values, const Pack<W, N>&) {
      if (count == 0) start = values[0];
      count += N;
      FG_UNROLL
      for (int i = 0; i < N; ++i) sum += values[i] - start, squares += (values[i] - start) * (values[i] - start);
    });
    const auto own_count = static_cast<W>(count);
    const W from_start = count > 0 ? sum / own_count : W(0);
    const W own_mean = count > 0 ? start - this->reference() + from_start : W(0);
    const W mean = sets.thread_group.sum(own_count * own_mean) / static_cast<W>(sets.size_of(sets.piece()));
    squares = sets.thread_group.sum(squares - sum * from_start + own_count * (own_mean - mean) * (own_mean - mean));
    if (sets.leads_piece()) this->partials[sets.thread_group.in_grid()] = {{mean, squares}};
  }
};

template <class T, int N>
struct NormalizeSets : ChannelNorm<T, N> {
  using W = Wide<T>;

  FG_DEVICE void operator()() const {
    const PlaneSets<N>& sets = this->sets;
    const auto* moments = this->partials + sets.set() * sets.pieces.value();
    const auto average = [&](auto term) {
      W total = 0;
      for (int64_t piece = sets.thread_group.thread_rank(); piece < sets.pieces.value();
           piece += sets.thread_group.size) {
        total += term(static_cast<W>(sets.size_of(piece)), moments[piece][0], moments[piece][1]);
      }
      return sets.thread_group.sum(total) / static_cast<W>(sets.size());
    };
    const W centre = average([](W count, W mean, W) { return count * mean; });
    const W variance =
        average([&](W count, W mean, W squares) { return squares + count * (mean - centre) * (mean - centre); });
    const W mean = this->reference() + centre, inverse = this->inverse_deviation(variance);
    if (sets.leads_piece() && sets.piece() == 0) this->statistics[sets.set()] = {{mean, variance}};

    const int64_t first_channel = this->first_channel();
    sets.each(this->x, this->no_dout, [&](int64_t plane, int64_t offset, const Pack<W, N>& values, const Pack<W, N>&) {
      const int64_t channel = first_channel + plane * this->channel_step();
      const W scale = inverse * this->of_channel(this->weight, channel, 1);
      const W shift = this->of_channel(this->bias, channel, 0);
      store(this->out + offset, make_pack<N>([&](int i) { return (values[i] - mean) * scale + shift; }));
    });
  }
};

/// With n the normalised values: the sums of dout * n and of dout, over pieces of each set's single channels.
template <class T, int N>
struct PieceGradientSums : ChannelNorm<T, N> {
  using W = Wide<T>;
  PlaneSets<N> channels;
  Divisor channels_in_set;

  FG_DEVICE void operator()() const {
    const Pack<W, 2> statistics = this->statistics[channels.set() / channels_in_set];
    W along_values = 0, along_ones = 0;
    channels.each(this->x, this->dout, [&](int64_t, int64_t, const Pack<W, N>& values, const Pack<W, N>& douts) {
      FG_UNROLL
      for (int i = 0; i < N; ++i) along_values += douts[i] * (values[i] - statistics[0]), along_ones += douts[i];
    });
    along_values = channels.thread_group.sum(along_values) * this->inverse_deviation(statistics[1]);
    along_ones = channels.thread_group.sum(along_ones);
    if (channels.leads_piece()) this->partials[channels.thread_group.in_grid()] = {{along_values, along_ones}};
  }
};

/// With g = dout * weight: dx = (g - mean(g) - n * mean(g * n)) / deviation.
template <class T, int N>
struct SetGradients : ChannelNorm<T, N> {
  using W = Wide<T>;
  int64_t channel_pieces;

  FG_DEVICE void operator()() const {
    const PlaneSets<N>& sets = this->sets;
    const int64_t first_channel = this->first_channel();
    const Pack<W, 2> totals = weighted_sums(first_channel), statistics = this->statistics[sets.set()];
    const W inverse = this->inverse_deviation(statistics[1]), share = inverse / static_cast<W>(sets.size());
    const W slope = totals[0] * share * inverse, level = totals[1] * share;
    sets.each(
        this->x, this->dout, [&](int64_t plane, int64_t offset, const Pack<W, N>& values, const Pack<W, N>& douts) {
          const W scale = inverse * this->of_channel(this->weight, first_channel + plane * this->channel_step(), 1);
          store(this->out + offset,
                make_pack<N>([&](int i) { return douts[i] * scale - level - (values[i] - statistics[0]) * slope; }));
        });
  }

  /// The set's sums of g * n and of g. On the way, its first thread group writes each channel's unweighted sums. The
  /// threads divide the channels, or the pieces if there is only one channel.
  FG_DEVICE Pack<W, 2> weighted_sums(int64_t first_channel) const {
    const PlaneSets<N>& sets = this->sets;
    const PieceThreads thread_group = sets.thread_group;
    const bool is_lone = this->channels_per_set == 1;
    Pack<W, 2> totals{};
    for (int64_t i = is_lone ? 0 : thread_group.thread_rank(); i < this->channels_per_set; i += thread_group.size) {
      const int64_t index = sets.set() * this->channels_per_set + i;
      Pack<W, 2> sums{};
      for (int64_t piece = is_lone ? thread_group.thread_rank() : 0; piece < channel_pieces;
           piece += is_lone ? thread_group.size : 1) {
        sums = make_pack<2>([&](int j) { return sums[j] + this->partials[index * channel_pieces + piece][j]; });
      }
      if (is_lone) sums = {{thread_group.sum(sums[0]), thread_group.sum(sums[1])}};
      if (sets.has_work() && sets.piece() == 0 && (!is_lone || thread_group.thread_rank() == 0)) {
        this->dweight[index] = sums[0];
        this->dbias[index] = sums[1];
      }
      const W gain = this->of_channel(this->weight, first_channel + i, 1);
      totals = make_pack<2>([&](int j) { return totals[j] + gain * sums[j]; });
    }
    return is_lone ? totals : Pack<W, 2>{{thread_group.sum(totals[0]), thread_group.sum(totals[1])}};
  }
};

template <class T, int N>
void normalize_sets(const char* name, const ChannelNormArgs& args) {
  using W = Wide<T>;
  using Pair = Pack<W, 2>;
  const int64_t batch = args.x.shape[0], channels = args.x.shape[1], positions = args.x.shape[2];
  const bool spans_batch = args.groups == 0;
  const int64_t per_sample = spans_batch ? channels : args.groups, per_set = channels / per_sample;
  const PlaneSets<N> sets(args.statistics.shape[0], spans_batch ? batch : per_set, positions, spans_batch);
  const PlaneSets<N> summed = args.dout && !spans_batch ? PlaneSets<N>(batch * channels, 1, positions, false) : sets;
  const Buffer partials(Device::cuda, summed.thread_groups() * sizeof(Pair));
  const ChannelNorm<T, N> common = {{},
                                    args.out.as<T>(),
                                    args.x.as<T>(),
                                    args.dout.as<T>(),
                                    args.weight.as<W>(),
                                    args.bias.as<W>(),
                                    args.dweight.as<W>(),
                                    args.dbias.as<W>(),
                                    args.statistics.as<Pair>(),
                                    partials.data<Pair>(),
                                    static_cast<W>(args.eps),
                                    sets,
                                    Divisor(per_sample),
                                    per_set};
  const auto start = [&](const PlaneSets<N>& over, const auto& kernel) {
    launch(name, over.thread_group.blocks_for(over.thread_groups()), kernel, PieceThreads::shared_bytes);
  };
  if (args.dout) {
    start(summed, PieceGradientSums<T, N>{common, summed, Divisor(per_set)});
    start(sets, SetGradients<T, N>{common, summed.pieces.value()});
  } else {
    start(sets, PieceMoments<T, N>{common});
    start(sets, NormalizeSets<T, N>{common});
  }
}

bool normalize_by_channel(const char* name, const ChannelNormArgs& args) {
  // Shorter planes would waste most of each memory transaction.
  if (args.x.shape[2] < pack_size) return false;
  with_packs(args.x.dtype, in_packs({args.out, args.x, args.dout}),
             [&](auto type, auto n) { normalize_sets<decltype(type), decltype(n)::value>(name, args); });
  return true;
}

}  // namespace

bool CudaBackend::batch_norm(const ChannelNormArgs& args) { return normalize_by_channel("batch_norm", args); }
bool CudaBackend::group_norm(const ChannelNormArgs& args) { return normalize_by_channel("group_norm", args); }

}  // namespace flashgrad::detail::cuda
