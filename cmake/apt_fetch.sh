#!/bin/sh
# Usage: apt_fetch.sh source|binary PACKAGE OLDEST_VERSION FOLDER
# Unpacks a Debian or Ubuntu package, or its upstream source, as FOLDER/PACKAGE, from the machine's
# own mirror. It needs no root and changes nothing outside FOLDER. Fails if there is no such package.
set -eu
kind=$1 package=$2 oldest=$3 folder=$4

command -v apt-get
mkdir -p "$folder/lists/partial" "$folder/cache"
cd "$folder"
. /etc/os-release
cat >apt.conf <<END
Dir::Etc::sourcelist "$folder/sources.list";
Dir::Etc::sourceparts "/dev/null";
Dir::State::lists "$folder/lists";
Dir::State::status "/dev/null";
Dir::Cache "$folder/cache";
#clear APT::Update;
END

# Usage: find_version deb|deb-src SUITE QUERY...
find_version() {
  apt-get indextargets --no-release-info --format "$1 \$(REPO_URI) $2 \$(COMPONENT)" \
    "Release: $VERSION_CODENAME" | sort -u >sources.list
  apt-get -c apt.conf update || true # One broken repository need not matter.
  shift 2
  version=$(apt-cache -c apt.conf "$@" "$package" | sed -n 's/^Version: //p' | head -n 1)
  dpkg --compare-versions "${version#*:}" ge "$oldest"
}

mkdir -p "$package.partial"
if [ "$kind" = binary ]; then
  find_version deb "$VERSION_CODENAME" show
  apt-get -c apt.conf download "$package=$version"
  dpkg-deb --extract "$package"_*.deb "$package.partial"
else
  # Source builds anywhere, so it may come from Debian's next release.
  find_version deb-src "$VERSION_CODENAME" showsrc --only-source ||
    find_version deb-src testing showsrc --only-source
  apt-get -c apt.conf source --download-only --only-source "$package=$version"
  tar -xf "$package"_*.orig.tar.?z -C "$package.partial" --strip-components=1 --no-same-owner
fi
mv "$package.partial" "$package"
