#!/bin/sh
# Usage: borrow_object.sh FULL_BUILD THIS_BUILD COMPILER ARGUMENTS... SOURCE
# A compiler launcher for the build with no CUDA. A file that does not ask whether there is CUDA
# compiles to the same code either way, so its object is copied from the full build.
set -eu
twin_folder=$1${PWD#"$2"}
shift 2

previous=
for source; do
  if [ "$previous" = -o ]; then object=$source; fi
  previous=$source
done

if [ "${object##*.}" = o ] && [ -f "$twin_folder/$object" ] && ! grep -q KEEL_WITH_CUDA "$source"; then
  exec cp "$twin_folder/$object" "$object"
fi
exec "$@"
