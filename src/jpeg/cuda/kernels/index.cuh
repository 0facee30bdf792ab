// Finds where every block starts in a Huffman stream, and its DC coefficient.
//
// A thread owns a piece of the stream, and a thread block a tile of consecutive pieces.
//
//   settle    Each thread skims its piece from a guessed state, then again whenever its left
//             neighbour's exit differs from its own entry. Wrong guesses fall into step with the
//             truth after a few MCUs, so this takes few rounds. At worst it takes one for each
//             piece, since a restart interval's first state is known. Where the stream repeats
//             itself, the host's hints replace the guesses. A thread holds on to its hint until the
//             others have settled, or their passing errors would travel through the whole part.
//             After two rounds few pieces are left, so they are queued for neighbouring threads.
//   record    A prefix sum of block counts numbers the blocks. The thread reads its piece once
//             more, to write down each block's start and to look for damage.
//   undo_dc   A prefix sum of the DC differences turns them into coefficients.
//
// Exits and both sums pass from a tile to the next through its mailbox. Each word there carries its
// own ready flag, so no fence is needed. Tiles are handed out in order as thread blocks start, so
// the one that is waited for is always running.
#pragma once

#include "jpeg/cuda/kernels/huffman.cuh"

namespace keel::jpeg::cuda {

// Where a decoder stands between two symbols.
struct alignas(8) State {
  u32 bit;
  u8 coefficient;
  u8 slot;
  bool is_posted;
  bool is_final;

  KEEL_DEVICE bool agrees_with(const State& other) const {
    return bit == other.bit && coefficient == other.coefficient && slot == other.slot;
  }
};

// The running DC sums of four components in one word, which adds like any integer. The last has
// only 15 bits, since a mailbox takes one for its flag.
struct DcSums {
  static constexpr int kFieldBits = 16;

  KEEL_DEVICE static u64 of(int difference, u32 component) {
    return static_cast<u64>(i64{difference}) << (kFieldBits * component);
  }

  // Right as long as no sum has left its field.
  KEEL_DEVICE static int field(u64 sums, u32 component) {
    constexpr u64 kBias = 0x4000'8000'8000'8000;
    const auto of_word = [&](u64 word) {
      return static_cast<u16>(word >> (kFieldBits * component));
    };
    return of_word((sums + kBias) << 1 >> 1) - of_word(kBias);
  }
};

class Indexer {
 public:
  // `tables` is shared memory, with room for those of any scan.
  KEEL_DEVICE static void run(const Arguments& arguments, SkimTables* tables) {
    __shared__ Shared shared;
    if (threadIdx.x == 0) {
      shared.task = atomicAdd(at(arguments, arguments.next_tile), 1);
      shared.queued = 0;
    }
    __syncthreads();
    const u32 task = shared.task;
    const ScanWork& scan = work_of(task, arguments, arguments.scans);
    if ((task - scan.first_task) * kPiecesPerTask >= scan.piece_count) return;
    load_tables(tables, at(arguments, scan.tables), scan.table_count);

    Indexer indexer(arguments, scan, task, shared, tables);
    indexer.settle();
    indexer.record();
    indexer.undo_dc();
    if (indexer.damaged_) at(arguments, arguments.damaged)[scan.image] = 1;
  }

 private:
  // Offsets in SkimTables. Choosing among numbers takes no branch, as choosing among pointers
  // would.
  static constexpr u32 kAc = sizeof(Lookup);
  static constexpr u32 kDcGroups = sizeof(LookupPair);
  static constexpr u32 kAcGroups = kDcGroups + sizeof(SkimTables::dc_groups);

  struct alignas(16) Skim {
    State entry;
    u32 end;
    u32 piece;
  };

  struct Skimmed {
    State exit;
    u32 blocks;  // Those that end on the way.
  };

  struct Shared {
    Skim queue[kPiecesPerTask];
    Skimmed skimmed[kPiecesPerTask];
    u64 sums[kPiecesPerTask];
    u64 warp_sums[kPiecesPerTask / kWarpSize];
    u64 carry;
    u32 task;
    u32 queued;  // In all rounds so far.
  };

  KEEL_DEVICE Indexer(const Arguments& arguments, const ScanWork& scan, u32 task, Shared& shared,
                      const SkimTables* tables)
      : shared_(shared),
        tables_(tables),
        words_(at(arguments, scan.stream)),
        mailbox_(at(arguments, arguments.mailboxes) + task),
        table_pattern_(scan.table_pattern),
        component_pattern_(scan.component_pattern),
        blocks_per_mcu_(scan.blocks_per_mcu),
        may_be_flat_(scan.may_be_flat) {
    const u32 piece = (task - scan.first_task) * kPiecesPerTask + threadIdx.x;
    if (piece >= scan.piece_count) return;  // Idle, as an interval of no bits and no blocks.
    const Interval* intervals = at(arguments, scan.intervals);
    const u32 interval = last_at_most(intervals, scan.interval_count, piece,
                                      [](const Interval& each) { return each.first_piece; });
    pieces_before_ = piece - intervals[interval].first_piece;
    entry_.bit = intervals[interval].first_bit + pieces_before_ * arguments.piece_bits;
    interval_end_ = intervals[interval + 1].first_bit;
    end_ = min(entry_.bit + arguments.piece_bits, interval_end_);
    if (scan.has_hints && pieces_before_ > 0) hint_ = at(arguments, scan.hints)[piece];

    const u32 blocks_before = interval * scan.blocks_per_interval;
    starts_ = at(arguments, scan.starts) + blocks_before;
    interval_blocks_ = min(scan.blocks_per_interval, scan.blocks - blocks_before);
  }

  KEEL_DEVICE static void load_tables(SkimTables* tables, const LookupPair* pairs, u32 count) {
    for (u32 i = 0; i < count; ++i) {
      copy_to_shared<kPiecesPerTask, LookupPair>(tables[i], pairs[i]);
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < count << kRootBits; i += kPiecesPerTask) {
      SkimTables& own = tables[i >> kRootBits];
      const u32 bits = i % (1 << kRootBits);
      own.dc_groups[bits] = group_entry(own.dc, own.ac, bits);
      own.ac_groups[bits] = group_entry(own.ac, own.ac, bits);
    }
    __syncthreads();
  }

  KEEL_DEVICE static u32 after(u32 slot, u32 period) { return slot + 1 == period ? 0 : slot + 1; }

  KEEL_DEVICE static void post(u64& word, u64 message) {
    *const_cast<volatile u64*>(&word) = message;
  }
  KEEL_DEVICE static u64 peek(const u64& word) { return *const_cast<const volatile u64*>(&word); }

  KEEL_DEVICE u32 offset_of_tables(u32 slot) const {
    return pick(table_pattern_, slot) * sizeof(SkimTables);
  }

  KEEL_DEVICE static u32 root_for(u32 coefficient) {
    return coefficient <= kCoefficients - kGroupReach ? kAcGroups : kAc;
  }

  KEEL_DEVICE const u16* table_at(u32 offset) const {
    return reinterpret_cast<const u16*>(reinterpret_cast<const u8*>(tables_) + offset);
  }

  // Keeps the compiler from putting the work off until a branch shows that it is needed.
  KEEL_DEVICE static u32 computed_here(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  KEEL_DEVICE bool ends_tile() const { return threadIdx.x == kPiecesPerTask - 1; }
  KEEL_DEVICE bool continues_tile() const { return threadIdx.x == 0 && pieces_before_ > 0; }

  // Reads to `end` or a little past it. Every round waits for this loop, so each lookup starts
  // before the last one's bookkeeping.
  template <bool kMayBeFlat>
  KEEL_DEVICE Skimmed skim(State from, u32 end) const {
    // Where all blocks share their tables, nothing in the stream could correct a wrong slot.
    const u32 period = table_pattern_ == 0 ? 1 : blocks_per_mcu_;
    u32 coefficient = from.coefficient;
    u32 next_slot = after(from.slot, period);
    u32 tables = offset_of_tables(from.slot);
    u32 next_tables = offset_of_tables(next_slot);
    u32 blocks = 0;
    FlatRuns flat_runs;

    SymbolReader reader(words_, from.bit);
    u32 entry =
        reader.look_up(table_at(tables + (coefficient == 0 ? kDcGroups : root_for(coefficient))));
    while (reader.bit() < end) {
      const Symbol symbol = reader.take(entry, table_at(tables + (coefficient == 0 ? 0 : kAc)));
      coefficient += symbol.advance();
      const bool ends_block = coefficient >= kCoefficients;
      const u32 same_block = computed_here(tables + root_for(coefficient));
      entry = computed_here(
          reader.look_up(table_at(ends_block ? next_tables + kDcGroups : same_block)));

      reader.refill(symbol);
      if (kMayBeFlat && ends_block && next_slot == 0) {
        const u32 mcus = flat_runs.pass(reader, words_, end);
        if (mcus > 0) entry = reader.look_up(table_at(next_tables + kDcGroups));
        blocks += mcus * period;
      }
      coefficient = ends_block ? 0 : coefficient;
      blocks += ends_block ? 1 : 0;
      tables = ends_block ? next_tables : tables;
      next_slot = ends_block ? after(next_slot, period) : next_slot;
      next_tables = computed_here(offset_of_tables(next_slot));
    }
    const u32 slot = (next_slot == 0 ? period : next_slot) - 1;
    return {{reader.bit(), static_cast<u8>(coefficient), static_cast<u8>(slot), true, false},
            blocks};
  }

  // Tiles start at different warps, or one of a multiprocessor's schedulers would do all the work.
  KEEL_DEVICE void skim_queue(u32 count) const {
    const u32 place = (threadIdx.x + shared_.task * kWarpSize) % kPiecesPerTask;
    if (place >= count) return;
    const Skim own = shared_.queue[place];
    const Skimmed skimmed = shared_.skimmed[own.piece] =
        may_be_flat_ ? skim<true>(own.entry, own.end) : skim<false>(own.entry, own.end);
    if (own.piece == kPiecesPerTask - 1)
      post(mailbox_->exit, __builtin_bit_cast(u64, skimmed.exit));
  }

  // The entry itself, where there is nothing to compare it with.
  KEEL_DEVICE State exit_before() const {
    if (pieces_before_ == 0) return entry_;
    if (threadIdx.x > 0) return shared_.skimmed[threadIdx.x - 1].exit;
    const auto posted = __builtin_bit_cast(State, peek(mailbox_[-1].exit));
    return posted.is_posted ? posted : entry_;
  }

  KEEL_DEVICE void settle() {
    u32 done = 0;
    const auto enqueue = [&] {
      shared_.queue[atomicAdd(&shared_.queued, 1) - done] = {entry_, end_, threadIdx.x};
    };
    bool holds_hint = hint_ != 0;
    if (holds_hint) entry_ = skim<true>({hint_, 0, 0, false, false}, entry_.bit).exit;
    enqueue();
    __syncthreads();
    for (;;) {
      const u32 count = shared_.queued - done;
      done += count;
      skim_queue(count);
      __syncthreads();
      const State before = exit_before();
      const bool disagrees = !entry_.agrees_with(before);
      const bool is_stale = disagrees && !holds_hint;
      if (is_stale) {
        entry_ = before;
        enqueue();
      }
      if (__syncthreads_or(is_stale || (continues_tile() && !before.is_final)) != 0) continue;
      if (__syncthreads_or(disagrees) == 0) break;
      holds_hint = false;
    }
    auto [exit, blocks] = shared_.skimmed[threadIdx.x];
    exit.is_final = true;
    exit_bit_ = exit.bit;
    blocks_ = blocks;
    if (ends_tile()) post(mailbox_->exit, __builtin_bit_cast(u64, exit));
  }

  // The sum of `value` over the interval's earlier pieces, modulo 2^63.
  KEEL_DEVICE u64 sum_before(u64 value, u64 Mailbox::* word) {
    const u32 lane = threadIdx.x % kWarpSize;
    u64 through = value;
    for (u32 step = 1; step < kWarpSize; step *= 2) {
      const u64 left = __shfl_up_sync(kAllLanes, through, step);
      if (lane >= step) through += left;
    }
    if (lane == kWarpSize - 1) shared_.warp_sums[threadIdx.x / kWarpSize] = through;
    __syncthreads();
    u64 before = through - value;
    for (u32 warp = 0; warp < threadIdx.x / kWarpSize; ++warp) before += shared_.warp_sums[warp];
    shared_.sums[threadIdx.x] = before;
    if (continues_tile()) {
      u64 message = 0;
      while (message == 0) message = peek(mailbox_[-1].*word);
      shared_.carry = message / 2;
    }
    __syncthreads();
    before +=
        pieces_before_ > threadIdx.x ? shared_.carry : -shared_.sums[threadIdx.x - pieces_before_];
    if (ends_tile()) post(mailbox_->*word, 2 * (before + value) + 1);
    return before;
  }

  // What follows the interval's last block is padding, or junk that libjpeg-turbo skips too.
  KEEL_DEVICE void record() {
    u32 block = static_cast<u32>(sum_before(blocks_, &Mailbox::blocks));
    u32 coefficient = entry_.coefficient;
    first_recorded_ = block + (coefficient > 0 ? 1 : 0);
    u32 slot = block % blocks_per_mcu_;
    for (SymbolReader reader(words_, entry_.bit);
         reader.bit() < exit_bit_ && block < interval_blocks_;) {
      const Symbol symbol =
          reader.read(table_at(offset_of_tables(slot) + (coefficient == 0 ? 0 : kAc)));
      if (coefficient == 0) {
        starts_[block] = {reader.bit(), symbol.value()};
        dc_sums_ += DcSums::of(symbol.value(), pick(component_pattern_, slot));
        ++recorded_;
      }
      coefficient += symbol.advance();
      if (coefficient >= kCoefficients) {
        damaged_ |= coefficient > kCoefficients && symbol.value_bits() > 0;
        damaged_ |= reader.bit() > interval_end_;
        coefficient = 0;
        slot = after(slot, blocks_per_mcu_);
        ++block;
      }
    }
    damaged_ |= end_ == interval_end_ && block < interval_blocks_;
  }

  KEEL_DEVICE void undo_dc() {
    constexpr u32 kAtOnce = 8;  // Loads in flight.
    u64 sums = sum_before(dc_sums_, &Mailbox::dc_sums);
    u32 slot = first_recorded_ % blocks_per_mcu_;
    for (u32 done = 0; done < recorded_; done += kAtOnce) {
      BlockStart* starts = starts_ + first_recorded_ + done;
      int differences[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) differences[i] = done + i < recorded_ ? starts[i].dc : 0;
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 component = pick(component_pattern_, slot);
        const int dc = DcSums::field(sums, component) + differences[i];
        sums += DcSums::of(differences[i], component);
        if (done + i < recorded_) starts[i].dc = dc;
        damaged_ |= dc != DcSums::field(sums, component);
        slot = after(slot, blocks_per_mcu_);
      }
    }
  }

  Shared& shared_;
  const SkimTables* tables_;
  const u32* words_;
  Mailbox* mailbox_;
  u32 table_pattern_;
  u32 component_pattern_;
  u32 blocks_per_mcu_;
  bool may_be_flat_;

  // The piece and its restart interval.
  u32 pieces_before_ = 0;
  u32 hint_ = 0;
  u32 end_ = 0;
  u32 interval_end_ = 0;
  u32 interval_blocks_ = 0;
  BlockStart* starts_ = nullptr;

  // What each step leaves for the next.
  State entry_{};
  u32 exit_bit_ = 0;
  u32 blocks_ = 0;
  u32 first_recorded_ = 0;
  u32 recorded_ = 0;
  u64 dc_sums_ = 0;
  bool damaged_ = false;
};

}  // namespace keel::jpeg::cuda
