// For checking what this library declares for itself against a vendor's own header.
#pragma once

#include <type_traits>

namespace keel {

// A vendor's type as we spell it. Specialise it for each type that has a name of ours. Any other
// enumeration is an int, if it has the size of one.
template <class Theirs>
struct Spell
    : std::conditional<std::is_enum_v<Theirs> && sizeof(Theirs) == sizeof(int), int, Theirs> {};

template <class Theirs>
using Spelled = typename Spell<Theirs>::type;

template <>
struct Spell<void> : std::type_identity<void> {};
template <class Theirs>
struct Spell<Theirs*> : std::add_pointer<Spelled<Theirs>> {};
template <class Theirs>
struct Spell<const Theirs> : std::add_const<Spelled<Theirs>> {};
template <class Result, class... Parameters>
struct Spell<Result(Parameters...)> : std::type_identity<Spelled<Result>(Spelled<Parameters>...)> {
};

}  // namespace keel

// In namespace keel.
#define KEEL_SPELLED_AS(Theirs, Ours) \
  template <>                         \
  struct Spell<Theirs> : std::type_identity<Ours> {}

// For a list of functions, such as KEEL_CUDA_FUNCTIONS.
#define KEEL_SAME_TYPE(member, symbol, type) \
  static_assert(std::is_same_v<keel::Spelled<decltype(::symbol)>, type>, #symbol)
