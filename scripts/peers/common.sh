# Sourced by each peer's launcher, after it has set $peer and defined install_peer.

home=${PEERS_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/inference-peers}/$peer
# Written last, so an interrupted install is not taken for a finished one.
stamp=$home/.installed

ensure_installed() {
  [[ -e $stamp ]] && return
  mkdir -p "$home"
  (
    flock 9
    [[ -e $stamp ]] && exit
    echo "Installing $peer into $home" >&2
    # An interrupted pip can leave half a package behind, which the next pip would accept.
    python3 -m venv --clear "$home"
    install_peer >&2
    touch "$stamp"
  ) 9>"$home.lock"
}

case ${1:-} in
  --is-installed) [[ -e $stamp ]] && exit || exit 1 ;;
  --install) ensure_installed; exit ;;
  *) ensure_installed ;;
esac
