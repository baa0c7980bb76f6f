"""Which values equal a gold, in a box and after "The answer is". Model-written, model-labelled."""

import pytest

MINUS, TIMES = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
COLUMN = r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}"
SQUARE = r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"

# Each row is a gold, the right answers and the wrong ones.
KINDS = {
    "thousands": [
        ("1234567", ["1,234,567", r"1\,234\,567", r"1,\!234,\!567", "1 234 567"], ["567", "1,234"]),
        ("9,000", ["9000", "9{,}000.00", "9 thousand"], ["9", "9.000", "90,00"]),
        ("2500000", ["2.5 million", r"2.5 \text{ million}"], ["2.5", "2.5 billion"]),
        ("12", ["twelve", "012"], ["1,2", "1 2", "3 4", "12 million", "12,000"]),
    ],
    "currency": [
        ("7.5", [r"\$7.50", "$7.50", "€7.50", "7.50 dollars", r"\text{\$7.50}"], [r"\$75"]),
        (r"\$1,200", ["1200", "1,200 dollars", "$1200"], ["1200 cents", "€1200"]),
        ("-4", [r"-\$4", r"\$-4"], [r"\$4"]),
    ],
    "percent": [
        (r"25\%", ["25", "25 percent", "25 per cent", "0.25", r"\frac14"], [r"0.25\%", "2500"]),
        ("0.6", [r"60\%"], [r"0.6\%", "60"]),
        ("60", ["60%", r"60 \text{ percent}"], ["0.6", r"6\%"]),
        (r"33\frac{1}{3}\%", [r"\frac{100}{3}\%", "1/3"], [r"33\%"]),
    ],
    "fraction_decimal": [
        (r"\frac{3}{4}", ["0.75", ".75", "6/8", r"\tfrac34", "¾"], ["0.7", "4/3", "3", "4"]),
        ("1.5", ["1 1/2", r"1\frac12", "1½", "3 / 2"], ["11/2", "1/2"]),
        (r"-\frac{7}{3}", [r"-2\frac{1}{3}", r"-2.\overline{3}"], ["-2.33", "-5/3"]),
        (18.0, ["18", "18.000"], ["180", "18.01", "1/0"]),
    ],
    "near_miss": [
        ("1/3", [r"\frac{2}{6}"], ["0.333333", "0.3333333333333333"]),
        (1e-07, ["0.0000001", "10^{-7}"], ["0", "1e-8", "0.00000011"]),
        (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{100}}", "0"]),
        (r"\frac{\pi}{10^{30}}", [r"10^{-30}\pi"], [r"\frac{\pi}{10^{31}}"]),
        (r"\sqrt{2}", [r"\sqrt2 \approx 1.414"], ["1.41421356237", r"\sqrt{2}+10^{-40}"]),
        (10**20, ["10^{20}"], ["100000000000000000001", "10^{20}+1"]),
    ],
    "negative": [
        (-8, [f"{MINUS}8", "- 8", "(-8)", "negative 8", "\N{EN DASH}8"], ["8", "+8"]),
        ("0", ["-0", "0.0", "zero"], ["0.001"]),
        ("-0.5", [r"\frac{1}{-2}", "-1/2"], [r"-\frac{-1}{2}"]),
    ],
    "units": [
        ("12", ["12 cm", "12cm", r"12\,\mathrm{kg}", "12 apples", "12th"], ["12x", "12 squared"]),
        (r"5 \text{ cm}^2", ["5 square centimeters", "5 cm²", "5"], ["5 cm", r"5\text{ m}^2"]),
        ("60 km/h", ["60 kilometers per hour", r"60\text{ km/h}"], ["60 mph", "60 m/s"]),
        (r"30^\circ", ["30°", "30 degrees", r"30^{\circ}", "30"], ["30 radians", r"30\%"]),
        ("3 hours", ["3 hr", "3 h"], ["3 minutes", "3 days"]),
        (r"20^\circ C", ["20 degrees Celsius", "20°C", "20 degrees"], ["20°F"]),
        ("5", [r"5\,\text{N}", "5 kJ", "5 Hz", r"5\,\Omega", r"5 \text{ J/kg}"], ["5 n", "5N"]),
        (r"5 \mathrm{~N}", ["5", "5 newtons"], ["5 J", "5 kN"]),
        ("1011_2", ["1011_{2}", "1011"], ["1011_3"]),
    ],
    "interval": [
        (r"[0, \infty)", ["[0, ∞)", r"x \ge 0", r"x \in [0,+\infty)"], [r"(0,\infty)", "x > 0"]),
        (r"(\frac12, 3]", ["(0.5, 3]"], ["(0.5, 3)", "[0.5, 3]", "0.5, 3"]),
        ("1 < x < 2", ["(1, 2)", "2 > x > 1"], ["[1, 2]", r"1 \le x < 2"]),
        (r"(-\infty, 0) \cup (1, 2]", [r"(1,2] \cup (-\infty,0)"], ["(1, 2]"]),
        (r"(-\infty, -1) \cup (6, \infty)", ["x < -1 or x > 6"], ["x < -1 or x > 7"]),
    ],
    "tuple": [
        ("(1, 2, 3)", ["(1,2,3)", "(x, y, z) = (1, 2, 3)"], ["(3,2,1)", r"\{1,2,3\}", "(1,2)"]),
        ("(3,100)", ["(3, 100)", "x = 3, y = 100"], ["3100", "(100, 3)"]),
        (r"\left( 3, \frac{\pi}{2} \right)", ["(3, pi/2)"], [r"(3, \pi)"]),
    ],
    "set": [
        (r"\{1, 2, 3\}", ["{3, 1, 2}", "3, 2, 1"], [r"\{1,2,3,4\}", "(1, 2, 3)", "3"]),
        (r"\{(1,2), (3,4)\}", [r"\{(3,4), (1,2)\}"], [r"\{(2,1), (3,4)\}"]),
        (r"\emptyset", [r"\{\}", r"\varnothing"], ["0", r"\{0\}"]),
    ],
    "solutions": [
        ("-2, 2", [r"\pm 2", "x = 2 or x = -2", r"2 \text{ and } -2"], ["2", "-2, 0, 2"]),
        (r"1 \pm \sqrt{5}", [r"1-\sqrt5, 1+\sqrt5"], [r"1+\sqrt{5}"]),
        ("4", [r"\{4\}"], [r"\pm 4", "3, 4", r"4 \text{ or } 5", r"4 \text{ or more}"]),
    ],
    "sqrt": [
        (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", "2*sqrt(3)"], [r"3\sqrt{2}", "2", "3.46"]),
        (r"\frac{\sqrt{2}}{2}", [r"\sqrt{0.5}", r"2^{-1/2}"], [r"\sqrt{2}"]),
        ("3", [r"\sqrt[3]{27}", r"\log_2 8"], [r"\sqrt{3}", r"3\pi", "3i"]),
        (r"1+\sqrt{2}", [r"\sqrt{3+2\sqrt{2}}", r"\frac{1}{\sqrt{2}-1}"], []),
    ],
    "scientific": [
        ("6.02e23", [r"6.02 \cdot 10^{23}", f"6.02 {TIMES} 10²³", "6.02 x 10^23"], ["6.02e22"]),
        ("0.00045", ["4.5E-4", r"45 \times 10^{-5}", "4.5*10^(-4)"], ["4.5", "4.5e4"]),
    ],
    "huge_power": [
        ("2^{100}", [str(2**100), "4^{50}"], [str(2**100 + 1)]),
        ("120", ["5!", r"\binom{10}{3}"], ["9^{9^{9^{9}}}", "(10^{9})!", "10^{10^{10}}"]),
        ("2^{2^{100}}", ["2^{2^{100}}"], ["2^{2^{101}}"]),
    ],
    "algebra": [
        ("x^2 + 2x + 1", ["(x+1)^2", "1 + 2x + x²"], ["(x-1)^2", "(y+1)^2", "1"]),
        ("x = 3", ["3", "x=3.0", "x = 6/2 = 3"], ["y = 3", "x = 4", "x > 3"]),
        ("y = 2x + 1", ["2x+1", "2x - y + 1 = 0"], ["y = 2x - 1"]),
        ("x + y = 5", ["y + x = 5"], ["5", "x - y = 5"]),
        ("f(x) = 2 x", ["2x", "f(x) = 2 x"], ["2"]),
        (r"\{x \mid -2 \le x < 1\}", ["[-2, 1)", r"\{x | -2 \le x < 1\}"], ["(-2, 1)"]),
        ("x", ["2x - x"], ["y"]),
        (r"\pi r^2 h", [r"h \pi r^2"], [r"\pi r^2"]),
        ("x = 1, y = 2", ["y = 2, x = 1", "(1, 2)"], ["x = 2, y = 1", "2, 1"]),
        ("0.5", [r"\sin 30^\circ"], [r"\sin 30"]),
        (r"\mathbb{R}", [r"(-\infty, \infty)"], [r"(0, \infty)"]),
        (r"\sin 2x", [r"2\sin x \cos x"], [r"2\sin x"]),
        (r"\frac{3\pi}{4}", [r"0.75\pi", "3π/4"], ["2.356", "3/4"]),
        ("3 - 4i", ["-4i + 3", "(2-i)^2"], ["3 + 4i", "3"]),
        (r"\infty", ["infinity", r"+\infty"], [r"-\infty"]),
    ],
    "commas_in_brackets": [
        (r"(0, 12) \cup (12, 144)", [r"(0,12)\cup(12,144)"], [r"(0,12)\cup(12,145)"]),
        (r"[1,100]\cup[200,300]", [r"[200, 300] \cup [1, 100]"], ["[1100, 200300]"]),
        ("(2,500), (5,200)", ["(5, 200), (2, 500)", "(2,500) and (5,200)"], ["2500, 5200"]),
        (r"\{(1, 120), (2, 60)\}", [r"\{(1,120), (2,60)\}"], [r"\{1120, (2,60)\}"]),
        (r"\{1, 100\}", [r"\{1,100\}"], ["1100"]),
        ("(1200, 5)", ["(1,200, 5)"], ["(1, 200, 5)"]),
        ("[5, 250)", [r"x \in [5,250)", r"5 \le x < 250"], ["5250"]),
        (r"(-\infty, 100]", [r"(-\infty,100]"], [r"(-\infty,100)"]),
        ("1000, 2500", ["1,000 and 2,500", "2,500, 1,000"], ["1, 2, 500"]),
        ("2, 100", ["100, 2", "2,100"], ["2100"]),
        ("27, 108, 135", ["27,108,135"], ["27108135"]),
        (r"\frac{1}{1000}", [r"\frac{1}{1,000}"], []),
    ],
    "named_quantity": [
        ("|AB| = 10", ["10", "AB = 10", "|AB|=10"], ["11", "|CD| = 10"]),
        (r"\angle ABC = 40^\circ", ["40", r"40^\circ", r"m\angle ABC = 40"], ["50"]),
        (r"S_{\triangle ABC} = 2\sqrt{3}", [r"\sqrt{12}", r"S = 2\sqrt{3}"], ["2"]),
        (r"\overline{XY} = 5", ["5", "XY = 5"], ["6"]),
        (r"v_{\text{max}} = 3 \text{ m/s}", ["3", r"v_{\max} = 3"], [r"v_{\min} = 3"]),
        (r"m_{\max }=n^{2}-n-1", ["n^2 - n - 1"], ["n^2 - n"]),
        ("AD : DB = 2 : 3", ["2:3", r"\frac{2}{3}", "AD:DB=2:3"], ["3:2", "DB:AD=2:3"]),
        (r"\frac{AD}{DB} = \frac{2}{3}", ["2/3"], ["3/2"]),
        (r"\frac{dy}{dx} = 2x", ["2x", "x + x"], ["x"]),
        ("f'(2) = 7", ["7"], ["2", "f(2) = 7"]),
        (r"P(X \ge 2) = 0.25", ["1/4"], ["2"]),
        ("P(A|B) = 0.2", ["1/5"], ["0.3"]),
        (r"\sin\theta = \frac{3}{5}", ["0.6"], [r"\cos\theta = \frac{3}{5}"]),
        (r"\Delta H = -92 \text{ kJ}", ["-92"], ["92"]),
        (r"\text{Total area} = 24", ["24", "A = 24"], ["25"]),
        ("a_{n+1} = 2^n", ["2^n"], ["2^{n+1}"]),
        (r"\vec{v} = (1, 2)", ["(1, 2)"], ["(2, 1)"]),
        ("[ABC] = 30", ["30"], ["15"]),
        ("k = 1, 2", ["1, 2", "k = 2 or k = 1"], ["1"]),
        ("f(x) = x, f(x) = -x", ["x, -x", r"f(x) = \pm x"], ["x"]),
        ("x^2 + y^2 = 25", ["y^2 + x^2 = 25"], ["25"]),
        ("y^2 = 4x", ["4x = y^2"], ["4x"]),
        ("2x = 6", ["6 = 2x"], ["6"]),
    ],
    "symbols": [
        ("E_1 - E_2", ["-E_2 + E_1", "E_{1}-E_{2}"], ["E_2 - E_1", "0"]),
        (r"\frac{E_0}{2}", ["0.5 E_0"], ["E_0"]),
        (r"\gamma^2 - 1", [r"(\gamma-1)(\gamma+1)"], [r"\gamma - 1"]),
        (r"(\gamma - 1) m c^2", [r"\gamma m c^2 - m c^2"], [r"\gamma m c^2"]),
        (r"\Gamma / 2", [r"\frac{\Gamma}{2}"], [r"\gamma / 2"]),
        ("I_1 + I_2", ["I_2 + I_1"], ["2 I_1"]),
        (r"\hbar \omega / 2", [r"\frac{1}{2} \omega \hbar"], [r"\hbar \omega"]),
        (r"v_{\max} + v'", [r"v^{\prime} + v_{\text{max}}"], [r"v_{\max} + v"]),
        ("a + (n-1) d", ["a + d n - d"], ["a + n d"]),
        ("2^T", ["2 \\cdot 2^{T-1}"], ["2"]),
        (r"\frac{dv}{dt} + v", [r"v + \frac{dv}{dt}"], ["v"]),
        (r"\dot{x} + x", [r"x + \dot{x}"], ["2x"]),
        (r"\log_2 n + 1", [r"1 + \log_{2} n"], [r"\log_3 n + 1"]),
    ],
    "matrix": [
        (COLUMN, [r"\begin{bmatrix}0.5\\-3\end{bmatrix}"], [COLUMN.replace("-", "")]),
        (SQUARE, [SQUARE.replace("4", "2^2")], [r"\begin{pmatrix}1&3\\2&4\end{pmatrix}", "4"]),
    ],
    "choice": [
        (r"\text{(C)}", ["C", "(C)", r"\textbf{(C)}\ 12", "C) 12"], ["B", "C or D", "(A), (C)"]),
        ("E", ["(E)"], ["A", "5"]),
    ],
    "words": [
        (r"\text{Evelyn}", ["Evelyn", r"\text{evelyn}"], ["Carla", "Evelyn or Carla"]),
        ("no", ["No"], ["on", "yes"]),
        (r"\text{no solution}", ["No solution"], ["0"]),
    ],
    "time_and_ratio": [
        (r"4:30 \text{ p.m.}", ["4:30 PM", "04:30pm", "4:30"], ["4:30 am", "2:15 pm", "30"]),
        ("3:4", ["3 : 4", r"\frac{3}{4}"], ["4:3", "4"]),
    ],
}
CASES = [
    pytest.param(gold, answer, reward, id=f"{kind}: {gold} | {answer}")
    for kind, rows in KINDS.items()
    for gold, right, wrong in rows
    for reward, answers in ((1, right), (0, wrong))
    for answer in answers
]


@pytest.mark.parametrize(("gold", "answer", "reward"), CASES)
def test_value(grade, gold, answer, reward):
    for reply in (rf"So we get $\boxed{{{answer}}}$.", f"The answer is {answer}."):
        verdict = grade(gold, reply)
        assert verdict.reward == reward, f"{reply} ({verdict.detail})"
