#!/bin/bash
if diff /app/names.txt <(printf '%s\n' ada li noor); then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
