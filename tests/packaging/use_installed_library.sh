#!/bin/sh
# Usage: use_installed_library.sh CMAKE SOURCE BUILD COMPILER
# Installs the build, moves what was installed, and builds and runs a copy of examples/cpp with it.
set -eu
cmake=$1 source=$2 build=$3
export CXX="$4"
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

"$cmake" --install "$build" --prefix "$PWD/installed"
mv installed moved
if grep -r -F -e "$source" -e "$build" moved/lib*/cmake; then exit 1; fi

# The example needs only a part of the library. This has every header compile and every object link.
cp -R "$source/examples/cpp" example
for header in moved/include/keel/*.h; do echo "#include <keel/${header##*/}>"; done >example/all.cpp
echo 'int main() {}' >>example/all.cpp
cat >>example/CMakeLists.txt <<'END'
add_executable(everything all.cpp)
target_link_libraries(everything PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,keel::keel>")
END

"$cmake" -S example -B built -DCMAKE_PREFIX_PATH="$PWD/moved"
"$cmake" --build built
built/sparse_layer
built/everything
