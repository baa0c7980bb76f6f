#!/bin/bash
if diff -b /app/answer.txt <(echo 2); then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
