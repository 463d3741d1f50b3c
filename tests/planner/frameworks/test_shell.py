"""The reader against bash itself, on scripts written here that only print their arguments."""

import shutil
import subprocess

import pytest

from realplan import InputError
from realplan.planner.frameworks.shell.script import read_script
from realplan.planner.frameworks.shell.values import first_unknown

SCRIPTS = [
    'a=1; b="$a 2"; launch $b "$b" \'$b\' x${a}y "" z\\ z',
    'launch ${NONE:-4} ${GIVEN:-4} "${NONE:-${GIVEN}0}" ${GIVEN:+on_$GIVEN} ${NONE:+on} "${NONE-a b}" ${NONE:-a b}',
    ': ${A:=5}; e=; launch $A "${e-unset}" ${e:-empty} ${#A}',
    "p=1024; r=${R:-$((1024 * 8))}; launch $(((p + r) * 2)) ${T:-$(((p + $r) / 3))} $((7 % 4)) $((p > r ? p : r))",
    'A=(x "y z" # remark\n  k=$GIVEN\n); A+=(w); E=(); launch "${A[@]}" ${A[@]} "${E[@]}" "${A[*]}" ${A[1]} ${#A[@]}',
    "launch a \\\n   b=1 \\\n c\\\nd \\\n\nB=2",
    "launch a \\\n  # b \\\n  : c",
    'if [ "$GIVEN" -gt 9 ]; then n=1; elif [[ $GIVEN == 7 && -z "$NONE" ]]; then n=2; else n=3; fi; launch $n',
    'if [ -n "$NONE" ] || { [ a != b ] && [ ! 1 -eq 2 ]; }; then launch yes; else launch no; fi',
    '[ "$GIVEN" -gt 1 ] && v=2 || v=null; (( GIVEN < 3 )) && w=a || w=b; launch $v $w',
    "case $GIVEN in 1|2) k=low;; [5-8]) k=mid;; *) k=high;; esac; launch $k",
    'for i in a b; do L+=(k=$i); done; for ((i=0; i<3; i++)); do s=$s$i; done; launch "${L[@]}" x$s',
    "n=0; while [ $n -lt 5 ]; do n=$((n + 2)); [ $n = 4 ] && break; done; launch $n",
    'go() { local x=$1; shift; launch $x "$@" $#; }; go a "b c" d',
    'n=1; f() { local n=4 m=5; k=$n; }; f; set -- x "y z"; launch $n $k ${m:-none} "$2" $#',
    'p=/m/Qwen2.5-7B.bin; launch ${p##*/} ${p%.*} ${p/m/n} ${p,,} $(basename $p) "$(dirname "$p")" `echo hi`',
    "a=1; export b=2; c=3; export c; declare -x d=4; e=5 bash -c 'launch ${a:-no} $b $c $d $e $GIVEN'",
    "set -a; a=1; set +a; b=2; env c=3 bash -e -c 'export b; launch $a ${b:-no} $c $0 $1' x y",
    'export Q=3; (Q=4); unset GIVEN; C="launch q=$Q ${GIVEN:-gone}"; eval $C',
    'launch x="[\'a\', \'b\']" y=\'["c"]\' "z=\\"$GIVEN\\"" 2>&1 | cat',
    'a=(1 1); a[0]=2; i=1; a[i]+=0; a[$((i + 4))]=x; a+=(y); b[2]=z; launch "${a[@]}" ${a[-1]} ${#a[1]} ${!a[@]} "$b"',
    'a=(x y z); unset "a[1]"; a=(w "${a[@]}"); a=v; c=([3]=p [1]=q); launch "${a[@]}" "${c[@]}" ${c[0]-no} ${c[2]:=r}',
    'declare -A m=([s]=1 ["x l"]="2 3" [$GIVEN]=4); k=s; m[$k]+=0; launch ${m[$k]} "${m["x l"]}" ${m[7]} ${m[t]:-5}',
    "declare -A m; m+=([a]=1 [b]=2); for k in ${!m[@]}; do t=$((${t:-0} + ${m[$k]})); done; launch $t ${#m[@]}",
    'f() { [ "$1" -gt 9 ]; }; if f $GIVEN; then n=1; elif ! f 10; then n=2; else n=3; fi; f 1 || m=4; launch $n $m',
    "f() { if true; then false; fi; }; g() { return 3; }; h() { g; return; }; f; a=$?; h || launch $a $?",
    "f() { for i in 1 2; do [ $i = 2 ] && return 0; done; return 1; }; f && a=y; (exit 2) || launch $a $?",
    "n=1; n=2 | cat; echo | n=3; for i in 4; do n=$i; done | cat; n=5 & wait; launch $n",
    "n=1; true && n=2 && read m 2>&1 | cat; true | false || a=x; ! true | false && b=y; launch $n ${m:-0} $a $b",
    "n=1; m=1; f() { declare n=2; local m; declare -g g=${m:-none}$k; }; k=3 f; launch $n $m $g ${k:-gone}",
    'a=(1 2 3); i=1; set -- p q r; launch $((a[i] + 1)) $((i++)) $((++i)) "${a[@]:1}" "${@:2:1}" ${a[@]+"${a[@]}"}',
    "declare -A m=([x]=1); [[ -v m[y] ]] || a=1; [[ -v m[x] && -v GIVEN ]] && b=2; [ -v NONE ] || launch $a $b",
    "f() { echo 4; }; if v=$(false); then k=1; elif v=$(f); then k=2; fi; launch $k $v",
    'a=x; b=y; set -- 4; p=$a/$b/c; launch $a.k=$1 $a/$b/$1 $a-$b-$a-$b-z "$a".k=$1 $p \'$a/$b/c\' \\$a "$a/$b/c $" z',
]


def launch_of(tmp_path, text, **variables):
    (tmp_path / "run.sh").write_text(text)
    script = read_script(tmp_path / "run.sh", variables)
    return next(list(words[1:]) for words, *_ in script.commands if words[0] == "launch")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash to compare with")
@pytest.mark.parametrize("text", SCRIPTS)
def test_arguments_are_those_that_bash_passes(tmp_path, text):
    text = "s=\n" + text
    printing = 'launch() { printf "%s\\0" "$@"; }; export -f launch\n' + text
    ran = subprocess.run(["bash", "-c", printing], env={"GIVEN": "7", "PATH": "/usr/bin:/bin"}, capture_output=True)
    assert launch_of(tmp_path, text, GIVEN="7") == ran.stdout.decode().split("\0")[:-1]


def test_nothing_is_executed_and_what_only_running_gives_stays_unknown(tmp_path):
    mark = tmp_path / "mark"
    words = launch_of(tmp_path, f"touch {mark}; echo > {mark}; n=$(touch {mark}); launch n=$((n * 2)) m=$NODES")
    assert not mark.exists()
    assert first_unknown(words[0]).startswith("$(touch")
    assert first_unknown(words[1]) == "$NODES"


@pytest.mark.parametrize("change", ["a[$(rank)]=3", "((a[1] += 2))", "b[a++]=1"])
def test_a_change_to_an_item_that_is_not_followed_leaves_no_item_known(tmp_path, change):
    assert all(map(first_unknown, launch_of(tmp_path, f'a=(1 2); {change}; launch ${{a[1]}} "${{a[@]}}"')))


def test_items_with_and_without_keys_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*\[KEY\]=VALUE"):
        launch_of(tmp_path, "n=1\na=([2]=x y); launch")


@pytest.mark.parametrize("change", ["let n=n+1", "read -r n <<< 2", "printf -v n %d 2"])
def test_a_change_that_is_not_followed_does_not_leave_the_old_value(tmp_path, change):
    assert first_unknown(launch_of(tmp_path, f"n=1; {change}; launch $n")[0]).startswith(change[:4])


def test_sourced_files_and_nested_shells_are_followed(tmp_path):
    (tmp_path / "model.sh").write_text("LAYERS=48\n")
    text = (
        'D="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; source "$D/model.sh"; srun bash -c "cd x && launch $LAYERS"'
    )
    assert launch_of(tmp_path, text) == ["48"]


def test_a_sourced_file_has_its_own_arguments_and_name_only_while_it_runs(tmp_path):
    (tmp_path / "size.sh").write_text("NODES=$1\n")
    text = "set -- 2; source size.sh 4; launch $NODES $1 $(basename ${BASH_SOURCE[0]})"
    assert launch_of(tmp_path, text) == ["4", "2", "run.sh"]


@pytest.mark.parametrize(
    "text",
    [
        "D=$(python -c 'import npu' 2>/dev/null && echo npu || echo gpu)",
        "if python -c 'import npu' | grep -q ok; then D=npu; else D=gpu; fi",
        "has_npu() { python -c 'import npu'; }; if has_npu; then D=npu; else D=gpu; fi",
    ],
)
def test_a_probe_is_taken_to_fail_and_is_reported(tmp_path, text):
    (tmp_path / "run.sh").write_text(f"{text}\nlaunch $D\n")
    script = read_script(tmp_path / "run.sh", {})
    assert script.commands[-1].words == ("launch", "gpu")
    assert "import npu" in script.doubts[0]


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "source run.sh",
        "a=x; while true; do a=$a$a; done",
        "for ((i = 0; i < 999; i++)); do for ((j = 0; j < 999; j++)); do :; done; done",
    ],
)
def test_a_script_without_end_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="cannot be followed"):
        launch_of(tmp_path, text)
