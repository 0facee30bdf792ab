// A libnvjpeg.so.13 on the fake driver, whose GPU 0 alone has hardware engines. It decodes nothing:
// a file's first byte says what becomes of it, and an image is filled with its engine's letter.
#pragma once

namespace keel::fake_nvjpeg {

inline constexpr char kFitsHardware = 'a';
inline constexpr char kNeedsSoftware = 'b';
inline constexpr char kBreaksHardware = 'c';  // Though the hardware claims to support it.
inline constexpr char kBreaksBoth = 'd';

inline constexpr char kByHardware = 'H';
inline constexpr char kBySoftware = 'S';

}  // namespace keel::fake_nvjpeg
