#!/bin/sh
# Installs the servers that the tests start: from Debian's packages as root, or else from conda-forge into
# the folder $1. Where neither is possible it names what the tests will skip.
set -u
folder=$1
debian="" conda=""

need() { # program, Debian package, conda-forge package
  for place in "$folder/bin" /usr/sbin /usr/lib/postgresql/*/bin; do
    [ -x "$place/$1" ] && return
  done
  command -v "$1" >/dev/null || { debian="$debian $2" conda="$conda $3"; }
}
apart() { # name, program, conda-forge package. Debian lacks these, and their programs clash with the others.
  [ -x "$folder-$1/bin/$2" ] && return
  command -v micromamba >/dev/null && micromamba create -q -y -p "$folder-$1" -c conda-forge "$3" && return
  echo "Tests that need $3 from conda-forge will be skipped." >&2
}
apart mysql mysqld "mysql-server=9"
apart redis6 redis-server "redis-server=6.2"
need redis-server redis-server redis-server
need initdb postgresql postgresql
need pgbouncer pgbouncer pgbouncer
need mariadbd mariadb-server mariadb
[ -n "$debian" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $debian && exit 0
fi
if command -v micromamba >/dev/null; then
  for package in $conda; do # one by one, as not every platform has them all
    [ -d "$folder" ] && action=install || action=create
    micromamba "$action" -q -y -p "$folder" -c conda-forge "$package" || echo "Tests that need $package will be skipped." >&2
  done
  exit 0
fi
echo "Tests that need these servers will be skipped:$debian" >&2
