#!/bin/sh
# ./run.sh         install, pretrain, fine-tune, chat
# ./run.sh test    install, and run the everyday tests
# On Windows, type the same lines with `py` for python3 and .venv\Scripts\python for $python.
set -e
cd "$(dirname "$0")"
python=.venv/bin/python
[ -x .venv/bin/pip ] || python3 -m venv .venv
$python -m pip install -q -r requirements.txt

if [ "$1" = test ]; then
    shift
    $python -m pip install -q -r requirements-dev.txt
    exec $python -m pytest -m "not slow" "$@"
elif [ -n "$1" ]; then
    echo "usage: ./run.sh [test]" >&2
    exit 2
fi

$python train.py
$python sft.py --base runs/base/ckpt_final.pt
[ -t 0 ] && exec $python sample.py
for question in "Who are you?" "What does shutil.rmtree do?" "What does os.path.basename do?"; do
    echo "you> $question"
    $python sample.py --prompt "$question"
done
